// The button that goes through the system's colours, light and dark.

const THEMES = ["auto", "light", "dark"];
const STORED = "tokenway.theme";

export function setUpTheme(control) {
  function apply(theme) {
    document.documentElement.dataset.theme = theme;
    control.textContent = `Theme: ${theme}`;
  }

  control.onclick = () => {
    const place = THEMES.indexOf(document.documentElement.dataset.theme);
    localStorage.setItem(STORED, THEMES[(place + 1) % THEMES.length]);
    apply(localStorage.getItem(STORED));
  };
  apply(localStorage.getItem(STORED) ?? "auto");
}
