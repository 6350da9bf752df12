//! An allocator for an instance that lives for one call.
//!
//! Most calls fit in a fixed arena, where allocating is an addition and memory never has to grow. Larger calls go on
//! to the standard allocator, which reuses what is freed.
//!
//! `bumpalo` cannot be the global allocator. `talc` can use a fixed arena, but it keeps lists of free blocks and merges
//! them, which one short call does not need.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::UnsafeCell,
    ptr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

const SIZE: usize = 256 << 10;

#[cfg(target_arch = "wasm32")]
#[global_allocator]
static ALLOCATOR: Arena = Arena::new();

struct Arena {
    bytes: UnsafeCell<[u8; SIZE]>,
    used: AtomicUsize,
}

// SAFETY: a component has one thread.
#[cfg(target_arch = "wasm32")]
unsafe impl Sync for Arena {}

impl Arena {
    const fn new() -> Self {
        Self { bytes: UnsafeCell::new([0; SIZE]), used: AtomicUsize::new(0) }
    }

    fn start(&self) -> *mut u8 {
        self.bytes.get().cast()
    }

    fn offset_of(&self, block: *mut u8) -> Option<usize> {
        Some(block.addr().wrapping_sub(self.start().addr())).filter(|offset| *offset < SIZE)
    }

    /// Makes the arena end after this block, if it fits.
    fn claim(&self, offset: usize, size: usize) -> bool {
        let Some(end) = offset.checked_add(size).filter(|end| *end <= SIZE) else { return false };
        self.used.store(end, Relaxed);
        true
    }

    fn is_last(&self, offset: usize, layout: Layout) -> bool {
        offset + layout.size() == self.used.load(Relaxed)
    }
}

// Inlined at each of their many uses, these would be a large part of a guest.
// SAFETY: blocks below `used` never overlap, and only the last is ever given back or resized.
unsafe impl GlobalAlloc for Arena {
    #[inline(never)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let start = self.start().addr();
        let offset = (start + self.used.load(Relaxed)).next_multiple_of(layout.align()) - start;
        if self.claim(offset, layout.size()) {
            self.start().wrapping_add(offset)
        } else {
            unsafe { System.alloc(layout) }
        }
    }

    #[inline(never)]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        match self.offset_of(block) {
            Some(offset) if self.is_last(offset, layout) => self.used.store(offset, Relaxed),
            Some(_) => {}
            None => unsafe { System.dealloc(block, layout) },
        }
    }

    #[inline(never)]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        match self.offset_of(block) {
            Some(offset) if self.is_last(offset, layout) && self.claim(offset, size) => block,
            Some(_) => unsafe {
                let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
                if !moved.is_null() {
                    ptr::copy_nonoverlapping(block, moved, layout.size().min(size));
                }
                moved
            },
            None => unsafe { System.realloc(block, layout, size) },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_stay_aligned_and_intact_in_the_arena_and_beyond_it() {
        let arena = Box::new(Arena::new());
        let mut blocks: Vec<(*mut u8, Layout, u8)> = Vec::new();
        let mut left_the_arena = false;
        let check = |(block, layout, fill): (*mut u8, Layout, u8)| {
            assert!(block.addr().is_multiple_of(layout.align()));
            assert!(unsafe { std::slice::from_raw_parts(block, layout.size()) }.iter().all(|byte| *byte == fill));
        };
        for step in 0..900_usize {
            let size = 1 + step * 7919 % 3001;
            let fill = step as u8;
            let mut layout = Layout::from_size_align(size, 1 << (step % 7)).unwrap();
            let victim = (step % 3 == 2).then(|| blocks.remove(if step % 2 == 0 { 0 } else { blocks.len() - 1 }));
            let block = match victim {
                Some((block, old, old_fill)) if step % 5 < 3 => {
                    layout = Layout::from_size_align(size, old.align()).unwrap();
                    let resized = unsafe { arena.realloc(block, old, size) };
                    check((resized, Layout::from_size_align(size.min(old.size()), old.align()).unwrap(), old_fill));
                    resized
                }
                victim => unsafe {
                    if let Some((block, old, _)) = victim {
                        arena.dealloc(block, old);
                    }
                    arena.alloc(layout)
                },
            };
            unsafe { block.write_bytes(fill, size) };
            left_the_arena |= arena.offset_of(block).is_none();
            blocks.push((block, layout, fill));
        }
        assert!(left_the_arena);
        blocks.into_iter().for_each(check);
    }
}
