// Pan and zoom: by dragging, scrolling and pinching.

const [MIN_SCALE, MAX_SCALE] = [0.005, 3];
/** Below the first, a new picture starts at its top instead of fitting. Below the second, text is not drawn. */
const [READABLE_SCALE, LEGIBLE_SCALE] = [0.9, 0.28];
const MARGIN = 24;
/** A pointer that has moved less than this many pixels is still clicking. */
const SLACK = 4;

const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

export class Viewport {
  /** The size of the picture. */
  size = { width: 0, height: 0 };
  #x = 0;
  #y = 0;
  #scale = 1;
  #canvas;
  #world;
  #width = 0;
  #pointers = new Map();

  /** `world` is the group, in the SVG element `canvas`, that moves. */
  constructor(canvas, world) {
    [this.#canvas, this.#world] = [canvas, world];
    canvas.addEventListener("wheel", (event) => this.#scroll(event), { passive: false });
    canvas.addEventListener("pointerdown", (event) => event.button || this.#pointers.set(event.pointerId, event));
    canvas.addEventListener("pointermove", (event) => this.#drag(event));
    for (const type of ["pointerup", "pointercancel", "pointerleave"]) {
      canvas.addEventListener(type, (event) => this.#pointers.delete(event.pointerId));
    }
    new ResizeObserver(() => this.#keepCentre()).observe(canvas);
  }

  /** Some of the picture always stays in sight. */
  pan(right, down) {
    const [{ clientWidth, clientHeight }, kept] = [this.#canvas, 2 * MARGIN];
    this.#x = clamp(this.#x + right, kept - this.size.width * this.#scale, clientWidth - kept);
    this.#y = clamp(this.#y + down, kept - this.size.height * this.#scale, clientHeight - kept);
    this.#world.setAttribute("transform", `translate(${this.#x} ${this.#y}) scale(${this.#scale})`);
    this.#canvas.classList.toggle("distant", this.#scale < LEGIBLE_SCALE);
  }

  /** The point `x`, `y` of the canvas stays where it is. */
  zoom(factor, x = this.#canvas.clientWidth / 2, y = this.#canvas.clientHeight / 2) {
    const scale = clamp(this.#scale * factor, MIN_SCALE, MAX_SCALE);
    const shrink = 1 - scale / this.#scale;
    this.#scale = scale;
    this.pan((x - this.#x) * shrink, (y - this.#y) * shrink);
  }

  fit(leastScale = MIN_SCALE) {
    const [{ clientWidth, clientHeight }, { width, height }] = [this.#canvas, this.size];
    this.#scale = clamp(Math.min(clientWidth / width, (clientHeight - MARGIN) / height), leastScale, 1.1);
    this.#x = (clientWidth - width * this.#scale) / 2;
    this.#y = Math.max((clientHeight - height * this.#scale) / 2, MARGIN); // clear of the search box
    this.pan(0, 0);
  }

  start() {
    this.fit(READABLE_SCALE);
  }

  /** Keeps the top centre of a rectangle at the same spot on the screen, though a new layout has moved it. */
  follow(before, after) {
    const right = before.x + before.width / 2 - after.x - after.width / 2;
    this.pan(right * this.#scale, (before.y - after.y) * this.#scale);
  }

  /** Brings a rectangle, or the top of a large one, into sight at a readable size, clear of the element `cover`. */
  reveal(place, cover) {
    if (this.#scale < LEGIBLE_SCALE * 2) this.#scale = READABLE_SCALE;
    this.#canvas.scrollIntoView({ block: "nearest" });
    const [canvas, covered] = [this.#canvas, cover].map((element) => element.getBoundingClientRect());
    const isAtSide = covered.width < canvas.width * 0.8;
    const right = covered.width && isAtSide ? covered.left - canvas.left : canvas.width;
    const bottom = covered.width && !isAtSide ? covered.top - canvas.top : canvas.height;
    const [x, y] = [this.#x + place.x * this.#scale, this.#y + place.y * this.#scale];
    const [width, height] = [place.width * this.#scale, Math.min(place.height * this.#scale, bottom / 2)];
    this.pan(
      x < 0 || x + width > right ? (right - width) / 2 - x : 0,
      y < 0 || y + height > bottom ? (bottom - height) / 2 - y : 0,
    );
  }

  /** A hidden canvas has no width, and moves nothing. */
  #keepCentre() {
    const { clientWidth } = this.#canvas;
    if (!clientWidth) return;
    if (this.#width) this.pan((clientWidth - this.#width) / 2, 0);
    this.#width = clientWidth;
  }

  #zoomAt(factor, clientX, clientY) {
    const { left, top } = this.#canvas.getBoundingClientRect();
    this.zoom(factor, clientX - left, clientY - top);
  }

  /** A trackpad's pinch arrives as a wheel event with Ctrl held. */
  #scroll(event) {
    event.preventDefault();
    const unit = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 20;
    if (!event.ctrlKey && !event.metaKey) return this.pan(-event.deltaX * unit, -event.deltaY * unit);
    this.#zoomAt(Math.exp(-clamp(event.deltaY * unit, -25, 25) / 100), event.clientX, event.clientY);
  }

  /** Capturing the pointer also keeps the end of a drag from clicking an item. */
  #drag(event) {
    const last = this.#pointers.get(event.pointerId);
    if (!last) return;
    const distance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
    if (!this.#canvas.hasPointerCapture(event.pointerId) && distance(event, last) < SLACK) return;
    this.#canvas.setPointerCapture(event.pointerId);
    const other = [...this.#pointers.values()].find((pointer) => pointer !== last);
    this.#pointers.set(event.pointerId, event);
    if (other) this.#zoomAt(distance(event, other) / (distance(last, other) || 1), other.clientX, other.clientY);
    else this.pan(event.clientX - last.clientX, event.clientY - last.clientY);
  }
}
