//! Builds the engines and the parts of a package, and tells the crate where they are.

use std::fs;

use witgate_toolchain::{Error, script};

fn main() {
    script::run(&["engines"], |built| {
        let image = |name: &String| {
            let file = |extension| built.dir.join("engines").join(name).with_added_extension(extension);
            format!("image!({name:?}, {:?}, {:?}),", file("wasm"), file("cwasm"))
        };
        let list = script::out_dir().join("engines.rs");
        fs::write(&list, format!("[{}]", built.names.iter().map(image).collect::<String>())).map_err(Error::file(&list))
    });
    script::run(&["engines/command"], |built| {
        println!("cargo::rustc-env=BUILT_PARTS={}", built.dir.display());
        Ok(())
    });
}
