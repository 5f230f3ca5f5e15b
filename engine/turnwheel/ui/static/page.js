// Fetches the server's pages, and changes this one in place to match.
export const all = (selector, root = document) => [...root.querySelectorAll(selector)];

export const explain = (error) =>
  error instanceof TypeError ? "The inspector cannot be reached." : error.message;

export async function read(response) {
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (response.ok) return page;
  throw new Error((page.querySelector("[role=alert]") ?? page.body).textContent);
}

export async function post(action, form, button) {
  const body = new URLSearchParams(new FormData(form, button));
  const response = await fetch(action, { method: "POST", body });
  return { page: await read(response), url: response.url };
}

// Typed text outlives Back and reload in this tab. It is filed under its own question.
document.addEventListener("input", ({ target }) => {
  if (target.dataset.draft) sessionStorage.setItem(target.dataset.draft, target.value);
});

export function restoreDrafts(root) {
  for (const box of all("[data-draft]", root)) {
    const draft = sessionStorage.getItem(box.dataset.draft);
    if (draft === null || draft === box.defaultValue) continue;
    box.value = draft;
    box.closest("details").open = true;
    box.dispatchEvent(new Event("input", { bubbles: true }));
  }
}

export function dropDrafts(root) {
  for (const box of all("[data-draft]", root)) sessionStorage.removeItem(box.dataset.draft);
}

export function withQuery(changes) {
  const url = new URL(location);
  for (const [name, value] of Object.entries(changes)) {
    url.searchParams.delete(name);
    for (const each of [value ?? []].flat()) url.searchParams.append(name, each);
  }
  return url;
}

// What the reader has opened, chosen or fetched is theirs, and an update leaves it alone.
const callbacks = {
  beforeAttributeUpdated: (name) => name !== "open" && name !== "selected",
  beforeNodeRemoved: (node) => !node.selected,
  beforeNodeMorphed(old, fresh) {
    if (!old.dataset?.content) return true;
    if (old.dataset.content === fresh.dataset.content) return false;
    old.querySelector("details")?.removeAttribute("open");
    return true;
  },
};

export const morph = (old, fresh) => Idiomorph.morph(old, fresh, { callbacks });
