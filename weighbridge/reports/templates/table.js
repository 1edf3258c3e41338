// Sorts, filters and pages each table of layers. Cells are set as text, never as markup.
"use strict";
const PAGE = 50;
const STATUS_COLUMN = 2;
const collator = new Intl.Collator("en", { numeric: true });

// null is a figure that was not finite, and "" one that was not measured.
const rank = (value) => (value === null ? Number.MAX_VALUE : value === "" ? -1 : value);
const compare = (a, b) =>
  typeof a === "string" && typeof b === "string" ? collator.compare(a, b) : rank(a) - rank(b);

function cellText(value) {
  if (value === null) return "not finite";
  return typeof value === "number" && value !== 0 && Math.abs(value) < 1e-3 ? value.toExponential(2) : value;
}

function matches(text, pieces) {
  let position = 0;
  return pieces.every((piece) => {
    const start = text.indexOf(piece, position);
    position = start + piece.length;
    return start >= 0;
  });
}

for (const section of document.querySelectorAll("section.layers")) {
  const { columns, rows } = JSON.parse(section.querySelector("script").textContent);
  const table = section.querySelector("table.sortable");
  const filter = section.querySelector("input");
  const [previous, next] = section.querySelectorAll("button[data-step]");
  let page = 0;

  const draw = () => {
    const pieces = filter.value.trim().toLowerCase().split("*");
    const shown = rows.filter((row) => matches(row.slice(0, 4).join(" ").toLowerCase(), pieces));
    const first = page * PAGE;
    const last = Math.min(first + PAGE, shown.length);
    table.tBodies[0].replaceChildren();
    for (const row of shown.slice(first, last)) {
      const line = table.tBodies[0].insertRow();
      row.forEach((value, column) => {
        const text = line.insertCell().appendChild(document.createElement("span"));
        text.textContent = cellText(value);
        if (column === STATUS_COLUMN && value !== "passed") text.className = `tag ${value}`;
      });
    }
    previous.disabled = page === 0;
    next.disabled = last === shown.length;
    section.querySelector("output").textContent = shown.length
      ? `${first + 1} to ${last} of ${shown.length.toLocaleString("en")}`
      : "no module matches";
  };
  const restart = () => {
    page = 0;
    draw();
  };

  const head = table.tHead.insertRow();
  columns.forEach((name, column) => {
    const cell = head.appendChild(document.createElement("th"));
    const button = cell.appendChild(document.createElement("button"));
    button.textContent = name;
    button.addEventListener("click", () => {
      const sign = cell.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      for (const other of head.cells) other.removeAttribute("aria-sort");
      cell.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      rows.sort((a, b) => sign * compare(a[column], b[column]));
      restart();
    });
  });
  filter.addEventListener("input", restart);
  section.addEventListener("click", ({ target }) => {
    if (target.dataset.step) {
      page += Number(target.dataset.step);
      draw();
    } else if (target.dataset.filter) {
      filter.value = target.dataset.filter;
      restart();
      filter.scrollIntoView({ block: "start" });
    }
  });
  draw();
}
