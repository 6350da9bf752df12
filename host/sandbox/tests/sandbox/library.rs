//! The modules that the build embeds.

use std::fs;

use witgate_embedded::LIBRARY;
use witgate_limits::{Limit, Limits};
use witgate_sandbox::{Config, LibraryImage, Sandbox};

use crate::{breached, call, sandbox};

/// The permissions of the mappings that hold a part of `bytes`.
fn permissions(bytes: &[u8]) -> Vec<String> {
    let wanted = bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len();
    let of_line = |line: &str| {
        let (range, rest) = line.split_once(' ')?;
        let (start, end) = range.split_once('-')?;
        let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).unwrap());
        (start < wanted.end && wanted.start < end).then(|| rest[..3].to_owned())
    };
    fs::read_to_string("/proc/self/maps").unwrap().lines().filter_map(of_line).collect()
}

/// One test, since only the first load of an image runs in place.
#[test]
fn every_module_runs_where_it_lies_under_the_usual_limits_and_needs_no_compiler() {
    let without_compiler =
        Sandbox::new(Config { limits: Limits::default(), cache_dir: None, compiler: Vec::new() }).unwrap();
    let is_runnable = |image: &LibraryImage| permissions(image.precompiled).contains(&"r-x".to_owned());
    for image in LIBRARY {
        assert!(!is_runnable(image), "{}", image.name);
        let loads = [(); 2].map(|()| without_compiler.library_module(image).unwrap());
        assert!(is_runnable(image), "{}", image.name);
        assert_eq!(loads[0].description(), loads[1].description());
    }
    let image = LIBRARY.iter().find(|image| image.name == "pinned-images").unwrap();
    let module = sandbox(&["memory=4Mi"]).library_module(image).unwrap();
    assert_eq!(breached(module.review(&mut call(), &" ".repeat(8 << 20), "{}", &[])), Limit::Memory);
}

#[test]
fn a_module_whose_machine_code_does_not_load_is_compiled() {
    let image = LibraryImage { precompiled: b"", ..LIBRARY[0] };
    let (module, built) = (sandbox(&[]).library_module(&image).unwrap(), witgate_test_guests::bytes(image.name));
    assert_eq!((module.digest(), module.guest_size()), (&*witgate_sandbox::digest(&built), built.len()));
}
