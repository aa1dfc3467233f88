// Starts the page: from the view that a report carries, or else from the server's, once a second.

const POLL = 1000;

class Page {
  constructor() {
    this.which = new Choice("Run", (search) => location.assign(search || "./"), "menu");
    this.which.value = location.search;
    [this.link, this.notice, this.download] = [h("span"), h(".banners"), h("a", { hidden: "" }, "History as CSV")];
    fill(document.getElementById("top"), h("span.brand", "fedge"), this.link, this.download, this.which.element);
    fill(document.getElementById("main"), this.notice);
    matchMedia("screen and (prefers-color-scheme: dark)").addEventListener("change", () => {
      this.showing = null; // charts take their colours when they are made
      if (this.view) this.show(this.view);
    });
    for (const kind of ["pointermove", "pointerdown"])
      addEventListener(kind, ({ x, y }) => Object.assign(tip, { x, y }), true);
    addEventListener("scroll", () => tip.show());
  }

  show(view) {
    const showing = `${view.type} ${view.status?.run}`;
    if (showing !== this.showing) {
      Chart.removeAll();
      this.screen = view.type === "fleet" ? new FleetScreen(view) : new ComparisonScreen();
      fill(document.getElementById("main"), this.notice, this.screen.elements);
    }
    Object.assign(this, { view, showing });
    this.screen.update(view);
  }

  async follow() {
    for (;;) {
      if (!document.hidden || !this.view) await this.#poll();
      await new Promise((resolve) => setTimeout(resolve, POLL));
    }
  }

  async #poll() {
    let view, problem;
    try {
      const response = await fetch(`view.json${location.search}`, { signal: AbortSignal.timeout(30 * POLL) });
      const tag = response.headers.get("ETag");
      if (response.status === 401) location.reload();
      if (!response.ok) problem = await response.text();
      else if (!tag || tag !== this.tag) [view, this.tag] = [await response.json(), tag];
      this.heard = new Date();
      refill(this.link, response.ok, () => response.ok && key("good", "Live"));
    } catch {
      refill(this.link, "away", () =>
        key("faint", this.heard ? `Not connected since ${this.heard.toLocaleTimeString()}` : "Not connected"),
      );
    }
    refill(this.notice, problem ?? null, () => problem && banner("bad", "Error", problem));
    if (view) this.#take(view);
  }

  #take(view) {
    const runs = view.runs.map(([number, job]) => [`?run=${number}`, `Run ${number}: ${job}`]);
    const compared = view.compared || view.type === "comparison" ? [["?comparison", "Comparison"]] : [];
    this.which.offer(runs.length ? [["", "Latest run"], ...runs, ...compared] : []);
    this.download.hidden = !view.run;
    this.download.href = `history.csv?run=${view.status?.run}`;
    this.show(view);
  }
}

async function unpacked(id) {
  const bytes = Uint8Array.from(atob(document.getElementById(id).text), (letter) => letter.charCodeAt(0));
  return bytes.length
    ? new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text()
    : "";
}

const page = new Page();

Promise.all([unpacked("library"), unpacked("view")]).then(([library, view]) => {
  document.head.append(h("script", library)); // which the page's policy allows by its hash
  if (view) page.show(JSON.parse(view));
  else page.follow();
});
