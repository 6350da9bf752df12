//! What witgate's own build compiles to Wasm and embeds in the binary.
//!
//! Each language under `engines/` becomes an entry of [`ENGINES`], and each guest under `policies/` one of [`LIBRARY`].
//! They come with machine code, so that start-up compiles nothing. [`package`] puts the parts under `engines/command` around a guest.

#![allow(dead_code, unused_macros, reason = "a directory of ready-built guests may hold no engine")]

pub mod package;

use witgate_sandbox::{EngineImage, LibraryImage};

/// Starts on a page, so that the sandbox can run the code where it lies.
#[cfg_attr(target_arch = "x86_64", repr(C, align(4096)))]
#[cfg_attr(not(target_arch = "x86_64"), repr(C, align(16384)))]
struct PageAligned<Bytes: ?Sized>(Bytes);

macro_rules! page_aligned {
    ($path:literal) => {{
        static BYTES: &PageAligned<[u8]> = &PageAligned(*include_bytes!($path));
        &BYTES.0
    }};
}

macro_rules! image {
    ($name:literal, $component:literal, $precompiled:literal) => {
        EngineImage { name: $name, component: include_bytes!($component), precompiled: page_aligned!($precompiled) }
    };
}

macro_rules! module {
    ($name:literal, $digest:literal, $size:literal, $compressed:literal, $precompiled:literal) => {
        LibraryImage {
            name: $name,
            digest: include_str!($digest),
            size: $size,
            compressed: include_bytes!($compressed),
            precompiled: page_aligned!($precompiled),
        }
    };
}

/// Every engine, in order of name.
pub static ENGINES: &[EngineImage] = &include!(concat!(env!("OUT_DIR"), "/engines.rs"));

/// Every module of the library, in order of name.
pub static LIBRARY: &[LibraryImage] = &include!(concat!(env!("OUT_DIR"), "/library.rs"));
