"use strict";
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

for (const button of all("th button")) {
  button.addEventListener("click", () => {
    const header = button.closest("th");
    const body = header.closest("table").tBodies[0];
    const isText = header.classList.contains("text");
    const order = header.getAttribute("aria-sort");
    const ascending = order ? order === "descending" : isText;
    const key = (row) => row.cells[header.cellIndex].textContent.trim();
    const compare = (a, b) => (isText ? a.localeCompare(b, "en", { numeric: true }) : parseFloat(a) - parseFloat(b));
    const rows = [...body.rows].sort(
      (a, b) => !key(a) - !key(b) || (ascending ? 1 : -1) * compare(key(a), key(b)) || 0, // blanks go last
    );
    body.append(...rows);
    all("th", header.parentElement).forEach((other) => other.removeAttribute("aria-sort"));
    header.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  });
}

function filterRows() {
  const [budget, words] = ["budget", "search"].map((id) => document.getElementById(id).value);
  const matches = (text) => words.toLowerCase().split(/\s+/).every((word) => text.toLowerCase().includes(word));
  for (const row of all("tbody tr")) row.hidden = !matches(row.dataset.text);
  const groups = all(".group, .reported");
  for (const group of groups) {
    group.hidden = (budget && group.dataset.budget !== budget) || !group.querySelector("tbody tr:not([hidden])");
  }
  document.getElementById("nothing").hidden = !(budget || words) || groups.some((group) => !group.hidden);
}
for (const event of ["input", "change"]) document.getElementById("filters").addEventListener(event, filterRows);
filterRows();
