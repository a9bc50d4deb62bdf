// Filters and keys. The page is complete without this script.
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const form = document.querySelector(".filters");
const fields = all("[data-filter]");

function matches(item, field) {
  const value = item.dataset[field.dataset.filter] ?? "";
  if (field.type === "search") return value.toLowerCase().includes(field.value.trim().toLowerCase());
  return !field.value || value.split(" ").includes(field.value);
}

function filter() {
  const items = all("[data-item]");
  for (const item of items) item.hidden = !fields.every((field) => matches(item, field));
  for (const group of all("[data-group]")) group.hidden = all("[data-item]", group).every((it) => it.hidden);
  const shown = items.filter((item) => !item.hidden).length;
  form.querySelector("output").value = shown === items.length ? "" : `${shown} of ${items.length} shown`;
}

function move(direction) {
  const stops = all("[data-stop]").filter((stop) => !stop.closest("[hidden]"));
  const current = stops.indexOf(document.activeElement);
  const inSight = stops.find((stop) => stop.getBoundingClientRect().top >= 0) ?? stops.at(-1);
  const next = current < 0 ? inSight : stops[current + direction];
  next?.focus({ preventScroll: true });
  next?.scrollIntoView({ block: "start" });
}

if (form) {
  form.hidden = false;
  form.addEventListener("input", filter);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    move(1);
  });
  filter(); // a browser restores the fields on reload
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape" && form) {
    form.reset();
    filter();
    document.activeElement.blur();
  } else if (event.target.matches("input, select")) {
    return;
  } else if (event.key === "j" || event.key === "k") {
    move(event.key === "j" ? 1 : -1);
  } else if (event.key === "/" && form) {
    event.preventDefault();
    form.querySelector("input").focus();
  }
});
