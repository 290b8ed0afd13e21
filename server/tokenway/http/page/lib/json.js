// JSON that survives a round trip. JSON.parse rounds a large seed, turns 1.0 into 1 and moves
// keys such as "2" to the front, and each of those changes a prompt or a sample.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\]]|[^\s{}[\],:"]+/g;

/** A number as it was written. */
class Numeral {
  constructor(text) {
    this.text = text;
  }
}

/** Objects become Maps. `subject` names the text in the error. */
export function parseExactly(text, subject) {
  try {
    JSON.parse(text);
  } catch (error) {
    throw new Error(`${subject} is not valid JSON. ${error.message}`);
  }
  const tokens = text.matchAll(TOKEN);
  const next = () => tokens.next().value[0];

  function read(token) {
    if (token === "[") {
      const items = [];
      for (let item = next(); item !== "]"; item = next()) items.push(read(item));
      return items;
    }
    if (token === "{") {
      const members = new Map();
      for (let key = next(); key !== "}"; key = next()) members.set(JSON.parse(key), read(next()));
      return members;
    }
    const value = JSON.parse(token);
    return typeof value === "number" && String(value) !== token ? new Numeral(token) : value;
  }

  return read(next());
}

/** Writes Maps and plain objects alike. `words` gives other spellings of true, false and null. */
export function write(value, { indent = "", words = {} } = {}) {
  function written(value, margin) {
    if (value instanceof Numeral) return value.text;
    if (typeof value === "string") return JSON.stringify(value);
    if (typeof value !== "object" || value === null) return words[value] ?? String(value);
    const inner = margin + indent;
    const [open, close] = Array.isArray(value) ? "[]" : "{}";
    const items = Array.isArray(value)
      ? value.map((item) => written(item, inner))
      : [...(value instanceof Map ? value : Object.entries(value))]
          .filter(([, item]) => item !== undefined)
          .map(([key, item]) => `${JSON.stringify(key)}:${indent && " "}${written(item, inner)}`);
    if (!indent) return open + items.join(",") + close;
    const line = open + items.join(", ") + close;
    if (margin.length + line.length <= 72) return line;
    return `${open}\n${inner}${items.join(`,\n${inner}`)}\n${margin}${close}`;
  }

  return written(value, "");
}

export const pretty = (value) => write(value, { indent: "  " });

export function parseObject(text, subject) {
  const value = parseExactly(text, subject);
  if (!(value instanceof Map)) throw new Error(`${subject} must be a JSON object.`);
  return value;
}

/** A copy of a Map, with these fields added or replaced. */
export const withFields = (members, fields) => new Map([...members, ...Object.entries(fields)]);
