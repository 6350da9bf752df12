//! Builds the engines, the library and the parts of a package, and tells the crate where they are.

use std::fs;

use witgate_toolchain::{Error, script};

fn main() {
    script::run("engines", |built| {
        let image = |name: &String| {
            let file = |extension| built.dir.join("engines").join(name).with_added_extension(extension);
            format!("image!({name:?}, {:?}, {:?}),", file("wasm"), file("cwasm"))
        };
        let list = script::out_dir().join("engines.rs");
        fs::write(&list, format!("[{}]", built.names.iter().map(image).collect::<String>())).map_err(Error::file(&list))
    });
    script::run("policies", |built| {
        let image = |name: &String| {
            let component = built.dir.join(name).with_added_extension("wasm");
            let size = component.metadata().map_err(Error::file(&component))?.len();
            let file = |extension| built.dir.join("policies").join(name).with_added_extension(extension);
            Ok(format!("module!({name:?}, {:?}, {size}, {:?}, {:?}),", file("digest"), file("deflate"), file("cwasm")))
        };
        let images = built.names.iter().map(image).collect::<Result<String, Error>>()?;
        let list = script::out_dir().join("library.rs");
        fs::write(&list, format!("[{images}]")).map_err(Error::file(&list))
    });
    script::run("engines/command", |built| {
        println!("cargo::rustc-env=BUILT_PARTS={}", built.dir.display());
        Ok(())
    });
}
