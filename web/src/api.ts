/** Requests to the server. Each carries the token from the page's address. */

export type Query = Record<string, string | number | boolean>;

export class ServerError extends Error {
  readonly status: number;

  constructor(message: string, status: number) {
    super(message);
    this.status = status;
  }
}

export async function sendRequest(path: string, query: Query = {}, body?: BodyInit): Promise<Response> {
  const token = new URLSearchParams(location.search).get("token") ?? "";
  const search = new URLSearchParams(Object.entries(query).map(([name, value]) => [name, String(value)]));
  const response = await fetch(`api/${path}?${search}`, {
    method: body === undefined ? "GET" : "POST",
    headers: { Authorization: `Bearer ${token}` },
    body,
  }).catch(() => {
    throw new ServerError("The viewer has stopped. Start it again with `lesionfield view`.", 0);
  });
  if (!response.ok) throw new ServerError(await response.text(), response.status);
  return response;
}

export async function getJson<T>(path: string, query: Query = {}): Promise<T> {
  return (await sendRequest(path, query)).json();
}

export async function postJson<T>(path: string, value: unknown): Promise<T> {
  return (await sendRequest(path, {}, JSON.stringify(value))).json();
}

/** A plane of an image. A pixel's value is `intercept + slope * stored`. */
export interface Pixels {
  rows: number;
  columns: number;
  slope: number;
  intercept: number;
  /** Whether slices were skipped to respond sooner. */
  coarse: boolean;
  stored: Uint16Array;
}

export async function getPixels(path: string, query: Query): Promise<Pixels> {
  const response = await sendRequest(path, query);
  const header = JSON.parse(response.headers.get("X-Pixels")!);
  return { ...header, stored: new Uint16Array(await response.arrayBuffer()) };
}

/** Download the file `name`, under the more descriptive name that the server gives it. */
export async function downloadFile(path: string, name: string): Promise<void> {
  const link = document.createElement("a");
  const response = await sendRequest(path, { name });
  link.href = URL.createObjectURL(await response.blob());
  link.download = decodeURIComponent(response.headers.get("Content-Disposition")!.split("''")[1]);
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
