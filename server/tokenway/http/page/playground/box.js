// Where a message is written: its text, and images that are picked, pasted or dropped.

import { fill, h } from "../lib/dom.js";
import { keepSoon } from "../lib/kept.js";
import { failure } from "../lib/states.js";
import { button } from "../lib/widgets.js";
import { imageShelf, readImage, thumbnails } from "./images.js";

export const isBlank = ({ text, images }) => !text.trim() && images.length === 0;

/**
 * It writes into `draft`, which has `text` and `images`. Call `draw()` after changing that from
 * outside. Enter calls `send`, and `buttons` stand at the end.
 */
export function messageBox(draft, label, send, ...buttons) {
  const input = h("textarea", { ariaLabel: label, placeholder: "Write a message", rows: 1 });
  const picker = h("input", { type: "file", accept: "image/*", multiple: true, hidden: true });
  const [attached, problem] = [h("div"), h("div")];

  function draw() {
    if (input.value !== draft.text) input.value = draft.text;
    fill(attached, thumbnails(draft.images, remove));
    fill(problem);
  }

  function remove(image) {
    draft.images = draft.images.filter((other) => other !== image);
    draw();
    input.focus();
  }

  async function attach(files) {
    const failures = [];
    for (const file of files) {
      try {
        const url = await readImage(file);
        draft.images = [...draft.images, { id: imageShelf.put(url), name: file.name }];
      } catch (error) {
        failures.push(failure(error));
      }
    }
    draw();
    fill(problem, failures);
    keepSoon();
    input.focus();
  }

  function take(event, { files }) {
    if (files.length === 0) return;
    event.preventDefault();
    attach([...files]);
  }

  picker.onchange = () => attach([...picker.files]).then(() => (picker.value = ""));
  input.oninput = () => (draft.text = input.value);
  input.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  };
  input.onpaste = (event) => {
    // A word processor copies its text as a picture too.
    if (!event.clipboardData.getData("text/plain")) take(event, event.clipboardData);
  };
  const pick = button("Attach an image", () => picker.click(), "quiet.attach");
  const element = h(
    "div.box",
    {
      ondragover(event) {
        if (event.dataTransfer.types.includes("Files")) event.preventDefault();
      },
      ondrop: (event) => take(event, event.dataTransfer),
    },
    problem,
    attached,
    input,
    h("div.row", pick, picker, buttons),
  );
  draw();
  return { element, input, draw };
}
