//! Builds the parts of a package, and tells `lib.rs` where they are.

use witgate_toolchain::script;

fn main() {
    script::run(&["guests/packaging"], |built| {
        println!("cargo::rustc-env=BUILT_PARTS={}", built.dir.display());
        Ok(())
    });
}
