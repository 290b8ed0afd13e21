// An outcome on the screen: its figures, what was cut or adjusted and why, and its tokens.

import { h } from "../lib/dom.js";
import { count, number } from "../lib/format.js";
import { badge, withCode } from "../lib/widgets.js";
import { PROTOCOLS } from "./protocols.js";
import { loadSequence, promptAndReply } from "./sequence.js";
import { tokenViewer } from "./viewer.js";

const noteList = (label, tone, items) =>
  items.length > 0 &&
  h(
    `ul.notice.notes.${tone}`,
    { ariaLabel: label },
    items.map((item) => h("li", item)),
  );

function adjustmentNote({ field, cause }) {
  const name = `\`${field}\``;
  return withCode(cause.includes(name) ? `Adjusted: ${cause}` : `Adjusted ${name}: ${cause}`);
}

/** What the server has said of a request. */
export const serversNotes = ({ warnings, adjustments }) => [
  noteList("Warnings", "warn", warnings.map(withCode)),
  noteList("Adjustments", "warn", adjustments.map(adjustmentNote)),
];

export const endingBadges = ({ isCutOff, malformed }) => [
  isCutOff === true && badge("Cut off at the token limit", "warn"),
  malformed && badge(`Malformed: ${malformed.join(", ")}`, "bad"),
];

/** Whether each image stands as a placeholder, where the engine has many tokens. */
const lacksImageTokens = ({ images, prompt, reply }) =>
  images > 0 && prompt.length !== reply?.promptSize;

function pagesNotes(outcome) {
  const { doubt, images, prompt, reply, changed = [] } = outcome;
  const fields = changed.map(([name, value]) => `\`"${name}": ${value}\``).join(", ");
  const subject = images === 1 ? "The image" : `Each of the ${images} images`;
  const notes = [
    doubt && `${doubt} Set the protocol if this is the wrong one.`,
    lacksImageTokens(outcome) &&
      `${subject} may stand as one placeholder among these ${number(prompt.length)} tokens. ` +
        (reply?.promptSize
          ? "The engine told only how many tokens it made of the prompt."
          : "Only the engine knows how many it takes, and a whole reply tells."),
    fields && `To show one reply's tokens, the page sent ${fields} in place of the request's own.`,
  ];
  return noteList("Notes", "plain", notes.filter(Boolean).map(withCode));
}

function figures(outcome) {
  const { protocol, model, prompt, prompts, images, reply, adjustments, overflow } = outcome;
  const size = count(reply?.promptSize ?? prompt.length, "token");
  const isExact = images === 0 || reply?.promptSize !== undefined;
  const cut = outcome.truncated_tokens;
  return [
    badge(PROTOCOLS[protocol].name),
    badge(model),
    badge(`${isExact ? size : `At least ${size}`} in the prompt`, overflow && "bad"),
    images > 0 && badge(count(images, "image")),
    reply?.cached > 0 && badge(`${number(reply.cached)} cached`),
    reply && [badge(`${count(reply.output.length, "token")} in the reply`), endingBadges(reply)],
    prompts > 1 && badge(`The first of ${count(prompts, "prompt")}`, "warn"),
    cut > 0 && badge(`${count(cut, "token")} cut`, "warn"),
    adjustments.length > 0 && badge(count(adjustments.length, "adjustment"), "warn"),
    !(adjustments.length || outcome.warnings.length || overflow) && badge("Not adjusted", "good"),
  ];
}

export async function reportOf(outcome, signal) {
  const { model, prompt, reply, overflow } = outcome;
  // The engine counts cached tokens in its own prompt, which may be longer than this one.
  const cached = lacksImageTokens(outcome) ? 0 : Math.min(reply?.cached ?? 0, prompt.length);
  const spans = { ...outcome.spans, cached: [[0, cached]] };
  const tokens = promptAndReply({ ...reply, model, prompt, spans });
  reply?.promptScores?.forEach((score, position) => score && tokens.scores.set(position, score));
  return [
    h("div.row.figures", figures(outcome)),
    overflow && h("p.notice.bad", "The server would refuse this request. ", withCode(overflow)),
    serversNotes(outcome),
    pagesNotes(outcome),
    tokenViewer(await loadSequence(tokens, signal)),
  ];
}
