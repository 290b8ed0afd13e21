// One session: its facts, its calls grouped by trajectory, and the part that is selected.

import { fill, h, onceShown } from "../lib/dom.js";
import { count, number, rounded, time } from "../lib/format.js";
import { linkTo } from "../lib/route.js";
import { failure, Slot } from "../lib/states.js";
import { badge, button, facts, openDialog } from "../lib/widgets.js";
import { callPanel } from "./call.js";
import { exportButton } from "./export.js";
import { ask, read } from "./routes.js";
import { trajectoryPanel } from "./trajectory.js";

async function remove(name) {
  const warning = h("p", "Its calls and trajectories cannot be brought back.");
  const form = h(
    "form.stack",
    { method: "dialog" },
    warning,
    h("button.danger", { value: "yes" }, "Delete the session"),
  );
  if ((await openDialog(`Delete ${name.id}?`, form)) !== "yes") return;
  await ask(name, "", { method: "DELETE" });
  location.hash = linkTo("sessions");
}

const overview = (session) =>
  facts({
    Key: session.key,
    Model: session.models.join(", "),
    Started: time(session.created_at),
    "Input tokens": number(session.input_tokens),
    "Output tokens": number(session.output_tokens),
    Reward: rounded(session.reward),
    Metadata:
      Object.keys(session.metadata).length > 0 && h("code", JSON.stringify(session.metadata)),
    "Goes on from":
      session.parent_session &&
      h(
        "a",
        { href: linkTo("sessions", { id: session.parent_session, key: session.key }) },
        session.parent_session,
      ),
    History: session.starts_midway && badge("Starts midway", "warn"),
  });

function outline(name, calls) {
  const callLink = (call) =>
    h(
      "a.call-link",
      { href: linkTo("sessions", { ...name, call: call.index }) },
      h("span", `Call ${call.index}`),
      call.aborted ? badge("aborted", "bad") : badge(call.finish_reason),
      h("small", `${number(call.input_tokens)} in · ${number(call.output_tokens)} out`),
    );

  function branch([trajectory, own]) {
    const { parent, shared_tokens } = own[0];
    return h(
      "li",
      h(
        "a",
        { href: linkTo("sessions", { ...name, trajectory }) },
        h("strong", `Trajectory ${trajectory}`),
        h(
          "small",
          parent === null
            ? count(own.length, "call")
            : `Leaves call ${parent} at token ${number(shared_tokens)}`,
        ),
      ),
      own.map(callLink),
    );
  }

  const branches = [...Map.groupBy(calls, (call) => call.trajectory)];
  return h("nav.outline.card", { ariaLabel: "Calls" }, h("ol", branches.map(branch)));
}

/** `name` has the session's `id` and `key`. */
export function sessionPage(name) {
  const body = new Slot(h("div.stack"));
  const panel = new Slot(h("div.stack.panel"));
  const problem = h("div");
  let calls = null;
  let links, selection;

  function showSelection() {
    if (!calls.length) return; // It was annotated before its first call.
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
    body.load(async (signal) => {
      const session = await read(name, "", { signal });
      calls = session.calls;
      links = outline(name, calls);
      showSelection();
      onceShown(links, () => {
        links.scrollTop = links.querySelector("[aria-current]")?.offsetTop - links.clientHeight / 2;
      });
      return [h("div.card.overview", overview(session)), h("div.session", links, panel.element)];
    });
  }

  refresh();
  const header = h(
    "header.row",
    h("h1", h("a", { href: linkTo("sessions") }, "Sessions"), " / ", name.id),
    button("Refresh", refresh),
    exportButton("Export", () => [name], `${name.id}.jsonl`, problem),
    button("Delete", () => remove(name).catch((error) => fill(problem, failure(error))), "danger"),
  );
  return {
    element: h("div.stack", header, problem, body.element),
    select(params) {
      selection = params;
      if (calls) showSelection();
    },
  };
}
