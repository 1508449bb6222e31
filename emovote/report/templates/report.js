"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const getById = (id) => document.getElementById(id);
const queryAll = (selector) => [...document.querySelectorAll(selector)];

function setUpErrorFilter() {
  const rows = queryAll("#errors tbody tr"), filters = queryAll("button[data-group]"), status = getById("error-count");
  const unfilteredStatus = status.textContent;
  function applyFilter(activeFilter) {
    for (const filter of filters) filter.setAttribute("aria-pressed", filter === activeFilter);
    for (const row of rows) row.hidden = Boolean(activeFilter) && row.dataset.group !== activeFilter.dataset.group;
    const visibleCount = rows.filter((row) => !row.hidden).length;
    status.textContent = activeFilter ? `${activeFilter.title}, ${visibleCount} listed.` : unfilteredStatus;
    getById("all-errors").disabled = !activeFilter;
    getById("errors").parentElement.scrollTop = 0;
  }
  for (const filter of filters) {
    filter.addEventListener("click", () => applyFilter(filter.getAttribute("aria-pressed") === "true" ? null : filter));
  }
  getById("all-errors").addEventListener("click", () => {
    document.querySelector("button[data-group][aria-pressed=true]").focus();
    applyFilter(null);
  });
  applyFilter(null);
}

// A table of buttons is one tab stop (a roving tabindex), and the arrow keys move within it.
function setUpArrowKeys(table) {
  const directions = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
  const buttons = [...table.querySelectorAll("button")];
  function setTabStop(tabStop) {
    for (const button of buttons) button.tabIndex = button === tabStop ? 0 : -1;
  }
  // A column may have no further button, so fall back to document order, which reaches all of them.
  function findNeighbor(button, [down, right]) {
    const visibleButtons = buttons.filter((other) => !other.closest("tr").hidden), index = visibleButtons.indexOf(button);
    const candidates = down + right > 0 ? visibleButtons.slice(index + 1) : visibleButtons.slice(0, index).reverse();
    const getColumnIndex = (other) => other.parentElement.cellIndex;
    return (down && candidates.find((other) => getColumnIndex(other) === getColumnIndex(button))) || candidates[0];
  }
  table.addEventListener("keydown", (event) => {
    if (!directions[event.key] || !buttons.includes(event.target)) return;
    event.preventDefault();
    findNeighbor(event.target, directions[event.key])?.focus();
  });
  table.addEventListener("focusin", (event) => setTabStop(event.target));
  const resetTabStop = () => setTabStop(buttons.find((button) => !button.closest("tr").hidden));
  new MutationObserver(resetTabStop).observe(table, { subtree: true, attributeFilter: ["hidden"] });
  resetTabStop();
}

function setUpPlayback() {
  const audio = getById("player"), message = getById("playback-error"), buttons = queryAll("#errors button");
  let playingButton = null;
  function setPlayingButton(button) {
    if (playingButton) playingButton.textContent = "Play";
    if (button) button.textContent = "Stop";
    playingButton = button;
  }
  function showPlaybackError(button) {
    const name = button.closest("tr").cells[1].textContent;
    message.textContent = `The audio of ${name} was not found, or this browser cannot play it. The page only links to `
      + "the corpus by a relative path. To embed the audio in a report, run emovote evaluate with --embed-audio.";
    setPlayingButton(null);
  }
  buttons.forEach((button, row) => button.addEventListener("click", () => {
    message.textContent = "";
    if (button === playingButton) return audio.pause();
    audio.src = data.audio.clips[data.audio.clip_indices[row]] ?? data.audio.urls[row];
    setPlayingButton(button);
    audio.play().catch((error) => error.name === "AbortError" || showPlaybackError(button));
  }));
  audio.addEventListener("pause", () => audio.paused && setPlayingButton(null));
  for (const event of ["pointerdown", "keydown"]) addEventListener(event, () => (message.textContent = ""));
}

function setUpExplorer() {
  const form = getById("explorer"), checkboxes = queryAll("#explorer [name=voter]");
  const getMethod = () => data.explorer[form.elements.method.selectedIndex];
  function describeSubset(voters, score) {
    const defaultVoters = getMethod().voters;
    if (!voters.length) return "Select a voter.";
    if (!score) {
      const command = `emovote compare RUN --rule ${getMethod().rule} --voters ${voters.join(",")}`;
      return `This subset was not precomputed. To score it under the plain rule, run: ${command}`;
    }
    const isDefault = voters.length === defaultVoters.length && defaultVoters.every((voter) => voters.includes(voter));
    return isDefault && getMethod().name.startsWith("fusion:") ? `This is ${getMethod().name} of the table.` : "";
  }
  function updateScore() {
    const mask = checkboxes.reduce((bits, checkbox, index) => bits | (BigInt(checkbox.checked) << BigInt(index)), 0n);
    const score = getMethod().scores[mask.toString(16)];
    for (const checkbox of checkboxes) checkbox.disabled = !getMethod().candidates.includes(checkbox.value);
    getById("no-voters").disabled = !getMethod().candidates.length;
    getById("method-description").textContent = `This is ${getMethod().description}.`;
    getById("subset-score").value = score ?? "none";
    const voters = checkboxes.filter((checkbox) => checkbox.checked).map((checkbox) => checkbox.value);
    getById("subset-status").textContent = describeSubset(voters, score);
  }
  function selectVoters(voters) {
    for (const checkbox of checkboxes) checkbox.checked = voters.includes(checkbox.value);
    updateScore();
  }
  form.elements.method.addEventListener("change", () => selectVoters(getMethod().voters));
  getById("default-voters").addEventListener("click", () => selectVoters(getMethod().voters));
  getById("no-voters").addEventListener("click", () => selectVoters([]));
  form.addEventListener("change", updateScore);
  selectVoters(getMethod().voters);
}

// Make a container focusable only if it overflows, so that the keyboard can scroll it.
function setUpScrolling() {
  const observer = new ResizeObserver((entries) => {
    for (const { target: container } of entries) {
      const overflows = container.scrollWidth > container.clientWidth || container.scrollHeight > container.clientHeight;
      container.tabIndex = overflows && !container.querySelector("button") ? 0 : -1;
    }
  });
  for (const container of queryAll(".scroll")) observer.observe(container);
}

if (getById("errors")) {
  setUpErrorFilter();
  setUpPlayback();
  queryAll("table:has(button)").forEach(setUpArrowKeys);
}
if (data.explorer) setUpExplorer();
setUpScrolling();
