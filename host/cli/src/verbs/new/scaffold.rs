//! A new project's own files. All languages start from one policy or one template, and so share its samples and suite.

use witgate_sandbox::GuestKind;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Language {
    Rust,
    Python,
    Rego,
    Cel,
    Jinja,
}

/// The text of the files at these paths below `scaffold/`, one after another.
macro_rules! text {
    ($($path:literal),+) => {
        concat!($(include_str!(concat!("../../../scaffold/", $path))),+)
    };
}

/// Each file's path and text.
pub(super) fn files(name: &str, world: GuestKind, language: Language) -> Vec<(String, String)> {
    let code = match (language, world) {
        (Language::Rust, GuestKind::Policy) => ("src/lib.rs", text!("policy/rust/lib.rs")),
        (Language::Rust, GuestKind::Template) => ("src/lib.rs", text!("template/rust/lib.rs")),
        (Language::Python, GuestKind::Policy) => ("app.py", text!("policy/python/app.py")),
        (Language::Python, GuestKind::Template) => ("app.py", text!("template/python/app.py")),
        (Language::Rego, _) => ("policy.rego", text!("policy/rego/policy.rego")),
        (Language::Cel, _) => ("policy.cel.yaml", text!("policy/cel/policy.cel.yaml")),
        (Language::Jinja, _) => ("template.jinja", text!("template/jinja/template.jinja")),
    };
    let (about, mut files) = match language {
        Language::Rust => (
            text!("rust.md"),
            vec![
                ("Cargo.toml", text!("manifest.toml")),
                // The versions that the SDK is tested with. Cargo drops the packages that the project does not use.
                ("Cargo.lock", text!("../../../engines/Cargo.lock")),
                (".gitignore", "/target\n*.wasm\n"),
            ],
        ),
        Language::Python => (
            text!("python.md"),
            vec![("wit/guest.wit", text!("../../../wit/guest.wit")), (".gitignore", "__pycache__\n*.wasm\n")],
        ),
        _ => (text!("source.md"), vec![(".gitignore", "*.wasm\n")]),
    };
    let readme = match world {
        GuestKind::Policy => {
            // Source text cannot describe its own kinds.
            let resource = match language {
                Language::Rego | Language::Cel => text!("policy/resource.yaml", "policy/match.yaml"),
                _ => text!("policy/resource.yaml"),
            };
            files.extend([
                ("policy.yaml", resource),
                ("example.yaml", text!("policy/example.yaml")),
                ("allowed.yaml", text!("policy/allowed.yaml")),
                ("suite.yaml", text!("policy/suite.yaml")),
            ]);
            text!("policy/README.md")
        }
        GuestKind::Template => {
            files.extend([
                ("template.yaml", text!("template/resource.yaml")),
                ("example.yaml", text!("template/example.yaml")),
                ("suite.yaml", text!("template/suite.yaml")),
            ]);
            text!("template/README.md")
        }
    };
    let readme = readme.to_owned() + &about.replace("SOURCE", code.0).replace("WORLD", &world.to_string());
    let files = files.into_iter().chain([code, ("README.md", &readme)]);
    files.map(|(path, text)| (path.to_owned(), text.replace("PROJECT", name))).collect()
}
