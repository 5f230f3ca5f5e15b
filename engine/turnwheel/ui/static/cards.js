// A card keeps its place and its size for as long as the page is open, whatever becomes of it.
import { all, morph } from "./page.js";

const PAUSE_AFTER_MOVING_MS = 1200;
const MOST_RUNS = 100; // An inbox that is left open does not grow without end.
const top = (card) => card.querySelector(".controls").getBoundingClientRect().top;
const unanswered = () => all(".question:not(.answered)");

export const shownRuns = () => [...new Set(all(".question:not(.settled)").map((card) => card.dataset.run))];

function settle(card, settled) {
  card.classList.toggle("settled", settled);
  card.querySelector("fieldset").disabled = settled;
}

export function showOutcome(card, page) {
  morph(card.querySelector(".outcome"), page.querySelector(".outcome"));
  card.classList.add("answered");
  settle(card, true);
}

export function updateCards(page) {
  const fresh = new Map(all(".question", page).map((card) => [card.dataset.question, card]));
  for (const card of unanswered()) {
    const twin = fresh.get(card.dataset.question);
    fresh.delete(card.dataset.question);
    if (card.classList.contains("sending")) continue;
    settle(card, !twin);
    if (!twin) continue;
    morph(card.querySelector(".about"), twin.querySelector(".about"));
    card.dataset.pause = twin.dataset.pause;
    for (const field of all("[name=pause]", card)) field.value = twin.dataset.pause;
  }
  // A page that was drawn just before an answer still holds its question.
  for (const { dataset } of all(".question.answered")) {
    if (fresh.get(dataset.question)?.dataset.pause === dataset.pause) fresh.delete(dataset.question);
  }
  if (shownRuns().length < MOST_RUNS) document.getElementById("questions")?.append(...fresh.values());
}

// A card grows when its user writes again. Scrolling then holds the one under the pointer still,
// and any card that has moved or is new takes no click for a moment.
export function holdingStill(change) {
  const before = new Map(all(".question").map((card) => [card, top(card)]));
  const hovered = document.querySelector(".question:hover");
  change();
  if (hovered) scrollBy(0, top(hovered) - before.get(hovered));
  for (const card of unanswered()) {
    if (Math.abs(top(card) - before.get(card)) < 2) continue;
    card.classList.add("moved");
    clearTimeout(card.timer);
    card.timer = setTimeout(() => card.classList.remove("moved"), PAUSE_AFTER_MOVING_MS);
  }
}

// Approve and Accept would ignore what is being typed, so they are off while a section is open.
new MutationObserver((records) => {
  for (const { target } of records) {
    const fieldset = target.closest("fieldset");
    for (const button of fieldset ? all(":scope > form button", fieldset) : []) {
      button.disabled = fieldset.querySelector("[open]") !== null;
    }
  }
}).observe(document.body, { subtree: true, attributeFilter: ["open"] });
