// One pane: a picture that can be zoomed, panned and windowed by mouse or touch, under an optional heat map.

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const MOST_ZOOM = 16;

export class Viewer {
  // `onUse` is told when the reader touches this pane, and `onDraw` whenever its look has changed.
  constructor(canvas, onUse, onDraw) {
    Object.assign(this, { canvas, onDraw, pointers: new Map() });
    this.show(null);
    new ResizeObserver(() => this.draw()).observe(canvas);
    canvas.oncontextmenu = (event) => event.preventDefault();
    canvas.ondblclick = (event) => this.toggleActualSize(this.place(event));
    canvas.onwheel = (event) => {
      event.preventDefault();
      onUse(this);
      this.zoom(2 ** (-clamp(event.deltaY * (event.deltaMode ? 30 : 1), -200, 200) / 300), this.place(event));
    };
    canvas.onpointerdown = (event) => {
      onUse(this);
      canvas.setPointerCapture(event.pointerId);
      this.pointers.set(event.pointerId, this.place(event));
    };
    canvas.onpointermove = (event) => this.drag(event);
    canvas.onpointerup = canvas.onpointercancel = (event) => this.pointers.delete(event.pointerId);
  }

  show(picture) {
    Object.assign(this, { picture, map: null });
    this.reset();
    if (picture) this.paint(); // at once, so that no question stands beside the image before
  }

  // `centre` is the middle of the pane as shares of the picture. Without a `chosenScale`, the picture fits the pane.
  reset() {
    this.set({ chosenScale: null, centre: [0.5, 0.5], width: 1, level: 0.5, inverted: false });
  }

  set(changes) {
    Object.assign(this, changes);
    this.draw();
  }

  // All lengths are in the screen's own pixels, so a scale of 1 is the full resolution.
  get size() {
    return [this.canvas.clientWidth, this.canvas.clientHeight].map((side) => Math.round(side * devicePixelRatio));
  }

  get fit() {
    return Math.min(this.size[0] / this.picture.width, this.size[1] / this.picture.height);
  }

  get scale() {
    return this.chosenScale ?? this.fit;
  }

  get shownSize() {
    return [this.picture.width * this.scale, this.picture.height * this.scale];
  }

  // From the middle of the pane.
  place({ offsetX, offsetY }) {
    return [offsetX, offsetY].map((offset, axis) => offset * devicePixelRatio - this.size[axis] / 2);
  }

  pan(by) {
    if (this.picture)
      this.set({ centre: this.centre.map((share, axis) => clamp(share - by[axis] / this.shownSize[axis], 0, 1)) });
  }

  zoom(factor, around = [0, 0]) {
    if (!this.picture) return;
    const before = this.scale;
    this.chosenScale = clamp(before * factor, Math.min(this.fit, 1), Math.max(this.fit, MOST_ZOOM));
    this.pan(around.map((distance) => distance * (1 - this.scale / before)));
    if (this.scale === this.fit) this.set({ chosenScale: null, centre: [0.5, 0.5] });
  }

  toggleActualSize(around) {
    if (this.picture) this.zoom((Math.abs(this.scale - 1) < 1e-6 ? this.fit : 1) / this.scale, around);
  }

  // `wider` in doublings, and `higher` in window widths.
  adjust(wider, higher) {
    if (!this.picture) return;
    const level = clamp(this.level + higher * this.width, this.picture.shade(0), this.picture.shade(this.picture.top));
    this.set({ width: clamp(this.width * 2 ** wider, 2 ** -6, 2 ** 3), level });
  }

  drag(event) {
    const [from, to] = [this.pointers.get(event.pointerId), this.place(event)];
    if (!from) return;
    const [by, other] = [[to[0] - from[0], to[1] - from[1]], [...this.pointers.values()].find((each) => each !== from)];
    this.pointers.set(event.pointerId, to);
    const distance = (point) => Math.hypot(point[0] - other[0], point[1] - other[1]) || 1;
    if (other) this.zoom(distance(to) / distance(from), other);
    else if (event.buttons & 2) this.adjust(by[0] / 200, by[1] / 400);
    else this.pan(by);
  }

  draw() {
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      this.paint();
    });
  }

  paint() {
    [this.canvas.width, this.canvas.height] = this.size;
    if (!this.picture) return;
    const [context, shown] = [this.canvas.getContext("2d"), this.shownSize];
    const corner = this.centre.map((share, axis) => Math.round(this.size[axis] / 2 - share * shown[axis]));
    context.imageSmoothingQuality = "high";
    for (const layer of [this.picture.rendered(this), this.map])
      if (layer) context.drawImage(layer, ...corner, ...shown);
    this.onDraw(this);
  }
}
