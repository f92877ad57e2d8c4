// Which groups to have open. Each function gives a set of items that includes the root.

const FEW_ITEMS = 24;
const MAX_OPEN_AT_FIRST = 40;
const DOMINANT_SHARE = 0.45;
/** More than this many items make a browser slow to draw. */
const MAX_OPEN_AT_ONCE = 3000;

/** Opens the groups that `isWanted` takes, outermost first, while no more than `most` items are drawn. */
function unfolded(root, isWanted, most) {
  const open = new Set([root]);
  let drawn = root.children.length;
  for (const parent of open) {
    for (const item of parent.children) {
      if (!item.children || !isWanted(item) || drawn + item.children.length > most) continue;
      drawn += item.children.length;
      open.add(item);
    }
  }
  return open;
}

export const allUnfolded = ([root]) => unfolded(root, () => true, MAX_OPEN_AT_ONCE);

/** A small model whole. Of a large one, only the groups that hold most of it, and so say nothing while folded. */
export function firstUnfolded(items) {
  const [root] = items;
  return unfolded(root, (item) => root.nodes <= FEW_ITEMS || item.nodes > root.nodes * DOMINANT_SHARE, MAX_OPEN_AT_FIRST);
}
