//! Builds the test guests, and tells `lib.rs` where they are.

use witgate_toolchain::script;

fn main() {
    script::run("tests/guests", |built| {
        println!("cargo::rustc-env=BUILT_GUESTS={}", built.dir.display());
        println!("cargo::rustc-env=GUESTS_TOOL={}", built.tool.display());
        println!("cargo::rustc-env=GUESTS_TARGET_DIR={}", built.target_dir.display());
        Ok(())
    });
}
