// One session: its facts, its calls, and the call or the trajectory that is selected.

import { fill, h, onceShown } from "../lib/dom.js";
import { number, time } from "../lib/format.js";
import { linkTo } from "../lib/route.js";
import { empty, failure, Slot } from "../lib/states.js";
import { clipped } from "../lib/table.js";
import { badge, button, facts, openDialog } from "../lib/widgets.js";
import { callPanel } from "./call.js";
import { exportControl } from "./export.js";
import { groupLink } from "./filters.js";
import { metadataList, rewardFacts } from "./notes.js";
import { outline } from "./outline.js";
import { ask, read } from "./routes.js";
import { trajectoryPanel } from "./trajectory.js";

async function remove(name, back) {
  const warning = h("p", "Its calls and trajectories cannot be brought back.");
  const form = h(
    "form.stack",
    { method: "dialog" },
    warning,
    h("button.danger", { value: "yes" }, "Delete the session"),
  );
  if ((await openDialog(`Delete ${name.id}?`, form)) !== "yes") return;
  await ask(name, "", { method: "DELETE" });
  location.hash = back;
}

/** Nothing, if the session's reward is for all of its calls. */
function rewardedCalls({ rewarded_calls: rewarded, call_count }) {
  if (rewarded === null || rewarded === call_count) return null;
  return badge(`The first ${number(rewarded)} of ${number(call_count)} calls`, "warn");
}

function summary(session, hasKeys) {
  const { key, parent_session: parent } = session;
  return facts({
    State: session.closed ? `Closed ${time(session.closed_at)}` : "Open",
    Key: key,
    Group: session.group && groupLink(session, hasKeys),
    Model: session.models.join(", ") || null,
    Started: time(session.created_at),
    "Last call": session.call_count > 0 && time(session.updated_at),
    "Input tokens": number(session.input_tokens),
    "Output tokens": number(session.output_tokens),
    ...rewardFacts(session),
    "Rewarded for": rewardedCalls(session),
    "Goes on from": parent && h("a", { href: linkTo("sessions", { id: parent, key }) }, parent),
    History: session.starts_midway && badge("Starts midway", "warn"),
    Metadata: metadataList(session.exactly("metadata")),
  });
}

/** `name` has the session's `id` and `key`, and `back` is the address of the list. */
export function sessionPage(name, { hasKeys, back }) {
  const body = new Slot(h("div.stack"));
  const panel = new Slot(h("div.stack.panel"));
  const [problem, age] = [h("div"), h("small.age")];
  const params = { session: name.id, key: name.key };
  const exporting = exportControl("Export", () => params, `${name.id}.jsonl`);
  let calls = null;
  let links, selection;

  function showSelection() {
    if (!calls.length) return;
    const kind = selection.has("trajectory") ? "trajectory" : "call";
    const index = Number(selection.get(kind) ?? calls.at(-1).index);
    for (const link of links.querySelectorAll("a")) {
      link.ariaCurrent = link.hash === linkTo("sessions", { ...name, [kind]: index }) || null;
    }
    const makePanel = kind === "call" ? callPanel : trajectoryPanel;
    panel.load((signal) => makePanel(name, index, signal, calls));
  }

  function refresh() {
    calls = null;
    fill(age);
    body.load(async (signal) => {
      const session = await read(name, "", { signal });
      calls = session.calls;
      links = outline(name, calls);
      fill(age, `As of ${time(Date.now() / 1000)}`);
      showSelection();
      onceShown(links, () => {
        links.scrollTop = links.querySelector("[aria-current]")?.offsetTop - links.clientHeight / 2;
      });
      return [
        h("div.card.overview", summary(session, hasKeys)),
        calls.length
          ? h("div.session", links, panel.element)
          : empty("No calls yet", "This session was annotated before its first call."),
      ];
    });
  }

  refresh();
  const confirmRemoval = () => remove(name, back).catch((error) => fill(problem, failure(error)));
  const header = h(
    "header.row",
    h("h1.trail", h("a", { href: back }, "Sessions"), " / ", clipped("span", name.id)),
    age,
    button("Refresh", refresh),
    exporting.control,
    button("Delete", confirmRemoval, "danger"),
  );
  return {
    element: h("div.stack", header, problem, exporting.outcome, body.element),
    select(params) {
      selection = params;
      if (calls) showSelection();
    },
  };
}
