// What belongs to one sign-in. It lives in the tab's own storage, and all of it goes when the sign-in ends.

const PREFIX = "forebay.";

export const recall = (name) => JSON.parse(sessionStorage.getItem(PREFIX + name));
export const remember = (name, value) => sessionStorage.setItem(PREFIX + name, JSON.stringify(value));

export function signIn(key) {
  remember("key", key);
  remember("visit", crypto.getRandomValues(new Uint32Array(2)).join());
}

/** Forget the key and the address, and load the page anew so that nothing stays in its memory either. */
export function signOut(reason = null) {
  for (const name of Object.keys(sessionStorage)) if (name.startsWith(PREFIX)) sessionStorage.removeItem(name);
  remember("reason", reason);
  document.body.replaceChildren();
  history.replaceState(null, "", location.pathname);
  location.reload();
}

/** An address can name a job or a search, so Back does not return to one of an earlier sign-in. */
export function claimAddress() {
  const visit = recall("visit"), isOwn = (history.state?.visit ?? visit) === visit;
  history.replaceState({visit}, "", isOwn ? location.href : location.pathname);
}
