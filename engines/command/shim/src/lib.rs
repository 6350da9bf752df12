//! Stands around a compiled guest under wasmtime. As in witgate, what the guest prints is its log, and to exit is to
//! crash. It also has the runner's imports that such a guest lacks.

#![cfg(target_arch = "wasm32")]

use bindings::{
    Answer, Claim, Guest, RenderStep, ReviewStep,
    exports::witgate::packaging::{guest_exit, guest_stdout},
    wasi::cli::stderr::{OutputStream, get_stderr},
};

#[allow(unreachable_pub, reason = "generated")]
mod bindings {
    wit_bindgen::generate!({
        path: ["../../../wit", "../../../wit/engine", "../wit"],
        world: "witgate:packaging/shim",
        generate_all,
    });
}

struct Shim;

bindings::export!(Shim with_types_in bindings);

impl guest_stdout::Guest for Shim {
    fn get_stdout() -> OutputStream {
        get_stderr()
    }
}

impl guest_exit::Guest for Shim {
    fn exit(_: Result<(), ()>) {
        Self::exit_with_code(1);
    }

    fn exit_with_code(_: u8) {
        // There is nowhere else to report to.
        get_stderr().blocking_write_and_flush(b"error: the guest exited instead of returning\n").ok();
        std::arch::wasm32::unreachable();
    }
}

impl Guest for Shim {
    fn review(_: String, _: String, _: Vec<Answer>) -> Result<ReviewStep, String> {
        Err("the component is a template, not a policy".to_owned())
    }

    fn render(_: String, _: String, _: Vec<Answer>) -> Result<RenderStep, String> {
        Err("the component is a policy, not a template".to_owned())
    }

    fn claims(_: String, _: String) -> Result<Vec<Claim>, String> {
        Ok(Vec::new())
    }

    fn set_stage(_: bool) -> bool {
        false
    }

    fn reads_inventory() -> bool {
        false
    }

    fn update_inventory(_: Vec<String>, _: Option<String>) -> Result<(), String> {
        Err("only Rego has an inventory".to_owned())
    }
}
