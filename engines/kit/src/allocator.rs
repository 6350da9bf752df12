//! An allocator for engines, which make and drop thousands of small values in each call.
//!
//! Rust's own allocator for Wasm, `dlmalloc`, merges each freed block with its neighbours and splits it again later. So
//! does `talc`. Here a freed small block goes into a list for its size, which is several times quicker. The lists are
//! bounded, so that memory freed in one size can serve another. All other blocks are left to `dlmalloc`.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    ptr,
};

/// Sizes are rounded up to this, which is also the alignment of small blocks.
const STEP: usize = 8;
const LARGEST: usize = 512;
const MAX_FREE_BYTES: usize = 1 << 20;

#[cfg(target_arch = "wasm32")]
#[global_allocator]
static ALLOCATOR: FreeLists = FreeLists::new();

struct FreeLists {
    /// One list for each size. A free block starts with the address of the next free block.
    lists: [Cell<*mut u8>; LARGEST / STEP + 1],
    /// The total size of the blocks in the lists.
    free_bytes: Cell<usize>,
}

// SAFETY: Wasm without atomics has only one thread.
#[cfg(all(target_arch = "wasm32", not(target_feature = "atomics")))]
unsafe impl Sync for FreeLists {}

impl FreeLists {
    const fn new() -> Self {
        Self { lists: [const { Cell::new(ptr::null_mut()) }; _], free_bytes: Cell::new(0) }
    }
}

/// What the system is asked for in place of `layout`, if that is small.
fn small(layout: Layout) -> Option<Layout> {
    let is_small = layout.size() <= LARGEST && layout.align() <= STEP;
    is_small.then(|| Layout::from_size_align(layout.size().next_multiple_of(STEP), STEP).ok()).flatten()
}

// SAFETY: a small block always comes from the system with the layout of its list, and goes back with it. It holds at
// least one aligned address, since no layout here has the size 0. It is in a list only between `dealloc` and `alloc`.
unsafe impl GlobalAlloc for FreeLists {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some(small) = small(layout) else { return unsafe { System.alloc(layout) } };
        let list = &self.lists[small.size() / STEP];
        let block = list.get();
        if block.is_null() {
            return unsafe { System.alloc(small) };
        }
        list.set(unsafe { block.cast::<*mut u8>().read() });
        self.free_bytes.set(self.free_bytes.get() - small.size());
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        match small(layout) {
            Some(small) if self.free_bytes.get() < MAX_FREE_BYTES => {
                unsafe { block.cast::<*mut u8>().write(self.lists[small.size() / STEP].replace(block)) };
                self.free_bytes.set(self.free_bytes.get() + small.size());
            }
            small => unsafe { System.dealloc(block, small.unwrap_or(layout)) },
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let wanted = unsafe { Layout::from_size_align_unchecked(size, layout.align()) };
        match (small(layout), small(wanted)) {
            (None, None) => unsafe { System.realloc(block, layout, size) },
            (old, new) if old == new => block,
            _ => unsafe {
                let moved = self.alloc(wanted);
                if !moved.is_null() {
                    moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                    self.dealloc(block, layout);
                }
                moved
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_keep_their_contents_and_the_lists_are_bounded() {
        let allocator = FreeLists::new();
        let layout = |seed: usize| Layout::from_size_align(1 + seed * 37 % 700, 1 << (seed % 6)).unwrap();
        for round in 0..3 {
            // SAFETY: each block is used within its layout, and freed once.
            let blocks = (0..20_000).map(|number| unsafe {
                let old = layout(number);
                let size = layout(number + round).size();
                let block = allocator.alloc(old);
                block.write_bytes(number as u8, old.size());
                (allocator.realloc(block, old, size), old, size, number as u8)
            });
            for (block, old, size, mark) in Vec::from_iter(blocks) {
                let kept = unsafe { std::slice::from_raw_parts(block, size.min(old.size())) };
                assert!(kept.iter().all(|byte| *byte == mark) && block.addr().is_multiple_of(old.align()));
                unsafe { allocator.dealloc(block, Layout::from_size_align(size, old.align()).unwrap()) };
            }
            assert!((MAX_FREE_BYTES..MAX_FREE_BYTES + LARGEST).contains(&allocator.free_bytes.get()));
        }
    }
}
