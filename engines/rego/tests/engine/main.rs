//! The engine's tests, in one binary. They run natively; the host's tests run the same code inside Wasm.

mod cases;
mod differential;

use witgate_rego::File;

fn files<S: AsRef<str>>(texts: impl IntoIterator<Item = S>) -> Vec<File> {
    texts.into_iter().zip(0..).map(|(text, n)| File { name: format!("m{n}"), text: text.as_ref().to_owned() }).collect()
}
