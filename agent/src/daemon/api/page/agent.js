// Asks the agent. The token stays in the browser's storage, and travels only in a header.

const KEY = "runlag-token";

export class Refusal extends Error {
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

export const token = () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);

// It lasts as long as the tab, unless it is to be `remembered`.
export function keepToken(value, remembered) {
  forgetToken();
  (remembered ? localStorage : sessionStorage).setItem(KEY, value);
}

export function forgetToken() {
  sessionStorage.removeItem(KEY);
  localStorage.removeItem(KEY);
}

export async function ask(path, parameters = "") {
  const headers = token() ? { Authorization: `Bearer ${token()}` } : {};
  const response = await fetch(`page/${path}?${parameters}`, { headers }).catch(() => {
    throw new Refusal(0, "the agent does not answer; check the connection, and reload this page");
  });
  if (!response.ok) throw new Refusal(response.status, (await response.text()).trim());
  return response.json();
}
