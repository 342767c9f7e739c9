// What the wheel, the mouse and fingers do on a plane's picture.
// A wheel's click is about this many pixels, and a trackpad's movement adds up to it.
const WHEEL_CLICK = 100;
// A press that moves fewer pixels than this is a click. A swipe steps one slice in so many.
const CLICK_SLACK = 5, SWIPE_PER_SLICE = 14;

// The wheel steps by whole slices, in proportion to its movement. With Ctrl, which a trackpad's pinch sends too, it zooms.
function onWheel(frame, view) {
  let moved = 0;
  frame.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !view.hasSlices) return;
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? WHEEL_CLICK / 3 : 1);
    if (event.ctrlKey) return view.magnify(Math.exp(-clamp(pixels, -25, 25) / 100), event);
    moved = pixels * moved < 0 ? pixels : moved + pixels;
    const isClick = Math.abs(pixels) >= WHEEL_CLICK / 2;
    const slices = isClick ? Math.sign(pixels) * Math.round(Math.abs(pixels) / WHEEL_CLICK) : Math.trunc(moved / WHEEL_CLICK);
    moved = isClick ? 0 : moved - slices * WHEEL_CLICK;
    if (slices) view.step(slices);
  });
}

// Two fingers zoom by how they part, and pan by how their middle moves.
function pinch(view, before, after, other) {
  const gap = (finger) => Math.hypot(finger.clientX - other.clientX, finger.clientY - other.clientY) || 1;
  const middle = { clientX: (after.clientX + other.clientX) / 2, clientY: (after.clientY + other.clientY) / 2 };
  view.pan((after.clientX - before.clientX) / 2, (after.clientY - before.clientY) / 2);
  view.magnify(gap(after) / gap(before), middle);
}

function onPointers(frame, view) {
  const pointers = new Map();
  let isDrag = false, changesWindow = false, swiped = 0;
  // The planes as they were before each of the last two presses.
  let beforePresses = [];

  function drag(event, right, down) {
    if (changesWindow) return dragWindow(right, down);
    if (view.isZoomed()) return view.pan(right, down);
    if (event.pointerType !== "touch") return view.pointAt(event);
    swiped += Math.abs(down) > Math.abs(right) ? down : right;
    const slices = Math.trunc(swiped / SWIPE_PER_SLICE);
    swiped -= slices * SWIPE_PER_SLICE;
    if (slices) view.step(slices);
  }

  frame.addEventListener("pointerdown", (event) => {
    if (event.isPrimary) pointers.clear();
    beforePresses = [...beforePresses.slice(-1), rememberedPlanes()];
    frame.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
    isDrag = pointers.size > 1;
    changesWindow = event.button === 2 || event.shiftKey;
    swiped = 0;
  });
  frame.addEventListener("pointermove", (event) => {
    const before = pointers.get(event.pointerId);
    if (!before) return;
    const right = event.clientX - before.clientX, down = event.clientY - before.clientY;
    isDrag ||= Math.hypot(right, down) >= CLICK_SLACK;
    if (!isDrag) return;
    const other = [...pointers.values()].find((pointer) => pointer !== before);
    pointers.set(event.pointerId, event);
    if (other) pinch(view, before, event, other);
    else drag(event, right, down);
  });
  frame.addEventListener("pointerup", (event) => {
    if (pointers.delete(event.pointerId) && !isDrag && !changesWindow) view.pointAt(event);
    view.settle();
  });
  // The clicks of a double click have moved the other planes, which is not what it means.
  frame.addEventListener("dblclick", () => {
    beforePresses[0]?.();
    toggleOnePlane();
  });
  frame.addEventListener("pointercancel", (event) => pointers.delete(event.pointerId));
  frame.addEventListener("contextmenu", (event) => event.preventDefault());
}
