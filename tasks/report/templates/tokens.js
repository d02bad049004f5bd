// The token table. Its columns are packed by tokens.py, and tokens reach the page only as text nodes.
(async () => {
  const PAGE = 15, MORE = 100;
  const [data, search, kind, order, rows, found, more] =
    ["data", "search", "kind", "order", "rows", "found", "more"].map(id => document.getElementById(id));
  found.textContent = "Loading…";

  async function bytes(packed) {
    const text = atob(packed), raw = new Uint8Array(text.length);
    for (let i = 0; i < raw.length; i++) raw[i] = text.charCodeAt(i);
    const stream = new Response(raw).body.pipeThrough(new DecompressionStream("deflate"));
    return new Uint8Array(await new Response(stream).arrayBuffer());
  }
  async function lines(packed) {
    const text = new TextDecoder().decode(await bytes(packed));
    return text ? text.split("\n") : [];
  }
  async function numbers(packed) {
    const b = await bytes(packed), n = b.length / 4;
    return new Int32Array(n).map((_, i) => b[i] | b[n + i] << 8 | b[2 * n + i] << 16 | b[3 * n + i] << 24);
  }
  async function unpackAlignment(packed) {
    let end = 0;
    const ends = (await numbers(packed.counts)).map(count => end += count);
    return {ends, sources: await numbers(packed.sources), values: packed.values && await numbers(packed.values)};
  }

  const packed = JSON.parse(data.textContent);
  const [labels, sourceLabels] = await Promise.all([packed.labels, packed.sourceLabels].map(lines));
  const [isNew, frequency, bits] = await Promise.all([packed.isNew, packed.frequency, packed.bits].map(numbers));
  const alignments = await Promise.all(packed.alignments.map(unpackAlignment));
  const folded = labels.map(label => label.toLowerCase());
  const orders = {id: Array.from(labels.keys())};
  const ordered = name => orders[name] ??= (key => orders.id.slice().sort((a, b) => key[b] - key[a]))({frequency, bits}[name]);

  // As tokens.py spells a token.
  const spelled = text => text.replace(/[\p{Cc}\p{Cf}\p{Z}]/gu, c =>
    ({" ": "␣", "\n": "⏎", "\t": "⇥"})[c] ?? `⟨U+${c.codePointAt(0).toString(16).padStart(4, "0")}⟩`);

  function matching() {
    const wanted = spelled(search.value).toLowerCase(), spaced = "␣" + wanted, exact = [], others = [];
    const id = /^#\d+$/.test(wanted) ? Number(wanted.slice(1)) : -1;
    const hidden = {new: 0, shared: 1}[kind.value];
    for (const i of ordered(order.value)) {
      // The very token that was asked for is shown whatever its kind.
      if (i === id || (wanted && (folded[i] === wanted || folded[i] === spaced))) exact.push(i);
      else if (isNew[i] !== hidden && folded[i].includes(wanted)) others.push(i);
    }
    return exact.concat(others);
  }

  function element(tag, className, ...children) {
    const made = Object.assign(document.createElement(tag), {className});
    made.append(...children);
    return made;
  }
  // Left to itself, a right-to-left token that begins with ⟨A7⟩ would take its direction from the A.
  const directed = chip => Object.assign(chip, {dir: /[\u0590-\u08ff\ufb1d-\ufdff]/.test(chip.textContent) ? "rtl" : "ltr"});
  const token = label => directed(element("bdi", "token", label));
  document.querySelectorAll(".token").forEach(directed);

  function alignmentCell({ends, sources, values}, i) {
    const cell = element("td", "aligned");
    for (let j = i ? ends[i - 1] : 0; j < ends[i]; j++) {
      const value = values ? [element("small", "", (values[j] / 100).toFixed(2))] : [];
      cell.append(element("span", "", token(sourceLabels[sources[j]] ?? `#${sources[j]}`), ...value));
    }
    return cell;
  }
  function row(i) {
    const figures = [i, frequency[i].toLocaleString("en"), bits[i] < 0 ? "" : (bits[i] / 100).toFixed(1)];
    const origin = isNew[i] || !alignments.length ? alignments.map(part => alignmentCell(part, i))
      : [Object.assign(element("td", "muted", "shared with the source"), {colSpan: alignments.length})];
    return element("tr", "", element("th", "", token(labels[i])), ...figures.map(f => element("td", "n", f)), ...origin);
  }

  let matches;
  function show(count) {
    const shown = rows.children.length;
    rows.append(...matches.slice(shown, shown + count).map(row));
    found.textContent = matches.length
      ? `${rows.children.length} of ${matches.length.toLocaleString("en")} tokens` : "No token matches.";
    more.hidden = rows.children.length === matches.length;
  }
  function update() {
    matches = matching();
    rows.replaceChildren();
    show(PAGE);
  }
  for (const control of [search, kind, order]) control.addEventListener("input", update);
  more.addEventListener("click", () => show(MORE));
  update();
})().catch(error => { document.getElementById("found").textContent = `This browser cannot show the table (${error}).`; });
