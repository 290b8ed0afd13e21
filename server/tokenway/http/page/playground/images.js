// Attached images. A message has each one's `id` and `name`, and its bytes are kept apart.

import { h } from "../lib/dom.js";
import { RANKS, Shelf } from "../lib/kept.js";
import { button } from "../lib/widgets.js";

/** The server has the limits that count. This one only spares the tab's memory. */
const MOST_MIB = 64;

export const imageShelf = new Shelf("playground.image", RANKS.attached, "An attached image");

/** Null if it found no room before a reload. */
export const urlOfImage = ({ id }) => imageShelf.get(id);

/** Resolves to the file as a data: URL. */
export function readImage(file) {
  return new Promise((resolve, reject) => {
    if (!file.type.startsWith("image/")) throw new Error(`${file.name} is not an image.`);
    if (file.size > MOST_MIB << 20) throw new Error(`${file.name} is over ${MOST_MIB} MiB.`);
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

/** With `remove(image)`, each has a button for that. */
export function thumbnails(images, remove) {
  function thumbnail(image) {
    const { name } = image;
    const src = urlOfImage(image);
    return h(
      "li",
      src
        ? h("img", { src, alt: name, title: name })
        : h("p.notice.warn", `${name} was too large to outlast the reload, and is no longer sent.`),
      remove &&
        Object.assign(
          button("×", () => remove(image)),
          { ariaLabel: `Remove ${name}` },
        ),
    );
  }

  return images.length > 0 && h("ul.images", { ariaLabel: "Images" }, images.map(thumbnail));
}
