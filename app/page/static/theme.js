// Light or dark: the system's choice, until the user makes another.

const SLOT = "graphferry.theme";
const systemTheme = () => (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

export function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(SLOT) ?? "";
}

export function toggleTheme() {
  if (localStorage.getItem(SLOT) && localStorage.getItem(SLOT) !== systemTheme()) localStorage.removeItem(SLOT);
  else localStorage.setItem(SLOT, systemTheme() === "dark" ? "light" : "dark");
  applyTheme();
}
