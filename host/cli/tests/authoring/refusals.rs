//! What `witgate new` and `witgate build` say when they cannot do their job.

use std::fs;

use crate::shell::{bash, console};

#[tokio::test]
async fn new_overwrites_nothing_and_needs_a_usable_name() {
    let home = tempfile::TempDir::with_prefix("project").unwrap();
    fs::write(home.path().join("notes"), "mine").unwrap();
    let commands = "$ witgate new . # exits with 1
        …is not empty…
        $ witgate new notes # exits with 1
        …cannot use notes…
        $ witgate new 2fast # exits with 1
        …start with a letter…
        $ witgate new witgate-sdk # exits with 1
        …the SDK's name…
        $ witgate new both --rego --python # exits with 1
        …cannot be used with…
        $ witgate new both --rego --template # exits with 1
        …cannot be used with…";
    console(bash(home.path(), None), commands).await;
    assert_eq!(fs::read_dir(home.path()).unwrap().count(), 1);
    console(bash(home.path(), None), "$ witgate new 'No_Latest tag'\nStarted the policy no-latest-tag …").await;
}

#[tokio::test]
async fn build_keeps_the_users_flags_and_wrapper_and_still_hides_paths() {
    let home = tempfile::tempdir().unwrap();
    // The guest prints where its dependency is, as a panic would, and then fails to compile.
    let commands = r#"$ mkdir -p 'far away/dep' guest/.cargo && cd guest
        $ printf 'package = { name = "dep", edition = "2024" }\nlib.path = "lib.rs"' > '../far away/dep/Cargo.toml'
        $ echo 'pub const FILE: &str = file!();' > '../far away/dep/lib.rs'
        $ printf 'package = { name = "flags", edition = "2024" }\nlib.path = "lib.rs"\n' > Cargo.toml
        $ printf 'dependencies.dep.path = "../far away/dep"\n[workspace]' >> Cargo.toml
        $ echo '#[cfg(mine)] const _: () = panic!("{}", dep::FILE);' > lib.rs
        $ echo 'target.wasm32-unknown-unknown.rustflags = ["--cfg=mine"]' > .cargo/config.toml
        $ witgate build # exits with 1
        …evaluation panicked: dep/lib.rs
        $ rm .cargo/config.toml && printf '#!/bin/sh\nexec "$@" --cfg=mine' > wrapper && chmod +x wrapper
        $ RUSTC_WRAPPER="$PWD/wrapper" witgate build # exits with 1
        …evaluation panicked: dep/lib.rs
        $ RUSTFLAGS=--cfg=mine witgate build # exits with 1
        …evaluation panicked: dep/lib.rs"#;
    console(bash(home.path(), None), commands).await;
}

#[tokio::test]
async fn build_says_what_a_project_lacks() {
    let home = tempfile::tempdir().unwrap();
    // `echo` names no directory of libraries, as a Rust without the target would not.
    let commands = r#"$ witgate build nowhere # exits with 1
        …cannot read nowhere…
        $ witgate build # exits with 1
        …Cargo.toml…
        $ touch lib.rs && printf 'package = { name = "plain", edition = "2024" }\nlib.path = "lib.rs"\n[workspace]' > Cargo.toml
        $ witgate build # exits with 1
        …set `crate-type = ["cdylib"]`…
        $ RUSTC=echo witgate build # exits with 1
        error: this Rust lacks the Wasm target; run `rustup target add wasm32-unknown-unknown`"#;
    console(bash(home.path(), None), commands).await;
}
