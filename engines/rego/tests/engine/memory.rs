//! A warm engine neither grows nor, for a request that it allows, allocates.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use witgate_rego::{Dialect, Moment};

use crate::{engine_with, files, messages};

thread_local! {
    /// This thread's bytes in use, and its number of allocations.
    static USAGE: Cell<(isize, usize)> = const { Cell::new((0, 0)) };
}

struct Counting;

// SAFETY: it only counts, and leaves the rest to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        USAGE.with(|usage| usage.update(|(bytes, count)| (bytes + layout.size() as isize, count + 1)));
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        USAGE.with(|usage| usage.update(|(bytes, count)| (bytes - layout.size() as isize, count)));
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const RULES: &str = r#"
    registries := {lower(name) | name := input.parameters.registries[_]}
    registry(image) = split(image, "/")[0]
    violation[{"msg": sprintf("%v is not in %v", [image, registries])}] {
        image := input.review.images[_]
        regex.match("^[a-z]+/", image)
        not registries[registry(image)]
        not data.inventory.exempt[image]
    }"#;
const PARAMETERS: &str = r#"{"registries": ["A", "B"]}"#;

#[test]
fn requests_loads_and_inventory_updates_leave_nothing_behind() {
    let (mut engine, id) = engine_with(RULES, PARAMETERS, "{}");
    let mut round = |n: usize| {
        let other = engine.load(files([format!("package p{n}\n{RULES}")]), Dialect::V0, PARAMETERS).unwrap().id;
        engine.update_inventory(&["exempt", &format!("c/{n}")], Some("true")).unwrap();
        engine.set_input(&format!(r#"{{"images": ["a/{n}", "c/{n}", "d/{n}"]}}"#), Moment::default()).unwrap();
        for id in [id, other] {
            assert_eq!(messages(engine.review(id, Vec::new())), [format!(r#"d/{n} is not in {{"a", "b"}}"#)]);
        }
        engine.update_inventory(&["exempt", &format!("c/{n}")], None).unwrap();
        engine.unload(other);
        USAGE.get().0
    };
    let warm = (1000..1020).map(&mut round).max();
    let later = (1020..1200).map(&mut round).max();
    assert!(later <= warm, "{warm:?} bytes grew to {later:?}");
}

#[test]
fn an_allowed_request_allocates_nothing() {
    let (mut engine, id) = engine_with(RULES, PARAMETERS, "{}");
    let counts = [(); 4].map(|()| {
        let before = USAGE.get().1;
        engine.set_input(r#"{"images": ["a/x", "b/y"]}"#, Moment::default()).unwrap();
        assert!(messages(engine.review(id, Vec::new())).is_empty());
        USAGE.get().1 - before
    });
    assert!(counts[0] > 0 && counts[3] == 0, "{counts:?}");
}
