// A session's calls, grouped by trajectory.

import { h } from "../lib/dom.js";
import { count, number, rounded } from "../lib/format.js";
import { linkTo } from "../lib/route.js";
import { clipped } from "../lib/table.js";
import { badge } from "../lib/widgets.js";
import { shortDifference } from "./difference.js";
import { isRewarded, namedRewards } from "./notes.js";

function callLink(name, call) {
  const versions = new Set(call.weight_versions.map((span) => span.version).filter(Boolean));
  const sizes = `${number(call.input_tokens)} in · ${number(call.output_tokens)} out`;
  const rewards = [call.reward !== null && `reward ${rounded(call.reward)}`, namedRewards(call)];
  return h(
    "a.call-link",
    { href: linkTo("sessions", { ...name, call: call.index }) },
    h("span", `Call ${call.index}`),
    call.aborted ? badge("aborted", "bad") : badge(call.finish_reason),
    h("small", sizes),
    versions.size > 0 && clipped("small", [...versions].join(" → ")),
    isRewarded(call) && clipped("small.rewarded", rewards.filter(Boolean).join(" · ")),
  );
}

function origin(calls) {
  const [first] = calls;
  if (first.parent === null) return count(calls.length, "call");
  return first.differs_in ? shortDifference(first) : `Goes on from call ${first.parent}`;
}

export function outline(name, calls) {
  const branch = ([trajectory, own]) =>
    h(
      "li",
      h(
        "a",
        { href: linkTo("sessions", { ...name, trajectory }) },
        h("strong", `Trajectory ${trajectory}`),
        h("small", origin(own)),
      ),
      own.map((call) => callLink(name, call)),
    );

  const branches = [...Map.groupBy(calls, (call) => call.trajectory)];
  return h("nav.outline.card", { ariaLabel: "Calls" }, h("ol", branches.map(branch)));
}
