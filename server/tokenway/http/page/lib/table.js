// A table that fits its window: long names are clipped, and on a phone each row is a card.

import { fill, h } from "./dom.js";

/** A text of any length on one line. The pointer shows it whole. */
export const clipped = (selector, text, properties = {}) =>
  h(`${selector}.clipped`, { title: text, ...properties }, text);

export const figure = (name, cell) => ({ name, cell, isFigure: true });

const isEmpty = (content) => [content].flat(Infinity).every((part) => !part);

/**
 * A column is `{ name, cell(row), isFigure, sort }`. One that is empty in every row is left out.
 * `nameOf(row)` tells a row from the others, for keeping the reader's place.
 */
export function table(label, columns, { whenEmpty, nameOf } = {}) {
  const element = h("div.table.fitted", { role: "region", ariaLabel: label, tabIndex: 0 });
  const say = (text) => fill(element, h("p.muted", text));
  const tag = (name, column) => (column.isFigure ? `${name}.numeric` : name);

  function show(rows) {
    if (!rows.length) return say(whenEmpty);
    const used = columns
      .map((column) => ({ ...column, cells: rows.map(column.cell) }))
      .filter(({ cells }) => !cells.every(isEmpty));

    function line(row, place) {
      const cells = used.map((column) => {
        const cell = h(tag("td", column), column.cells[place]);
        cell.dataset.label = column.name;
        return cell;
      });
      const element = h("tr", cells);
      if (nameOf) element.dataset.name = nameOf(row);
      return element;
    }

    const heads = used.map((own) => h(tag("th", own), { ariaSort: own.sort }, own.name));
    const grid = h("table", h("thead", h("tr", heads)), h("tbody", rows.map(line)));
    const widths = used.map(({ isFigure }) => `minmax(${isFigure ? "max-content" : "84px"}, auto)`);
    grid.style.setProperty("--columns", widths.join(" "));
    fill(element, grid);
  }

  say("Loading…");
  return { element, show, say };
}
