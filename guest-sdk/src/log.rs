//! The guest's log, which is standard error.

/// Logs a line, formatted as by `println!`, which itself prints nothing in a guest. `witgate decisions` shows it.
#[macro_export]
macro_rules! log {
    ($($arguments:tt)*) => {
        $crate::log::line(format_args!($($arguments)*))
    };
}

#[cfg(not(target_arch = "wasm32"))]
pub fn line(text: std::fmt::Arguments) {
    eprintln!("{text}");
}

#[cfg(target_arch = "wasm32")]
pub fn line(text: std::fmt::Arguments) {
    /// The most that WASI takes in one blocking write.
    const CHUNK: usize = 4096;
    let stderr = bindings::wasi::cli::stderr::get_stderr();
    for chunk in format!("{text}\n").as_bytes().chunks(CHUNK) {
        // There is nowhere else to report to.
        stderr.blocking_write_and_flush(chunk).ok();
    }
}

/// Otherwise a panic would be a bare trap.
pub(crate) fn report_panics() {
    #[cfg(target_arch = "wasm32")]
    std::panic::set_hook(Box::new(|panic| line(format_args!("{panic}"))));
}

#[cfg(target_arch = "wasm32")]
mod bindings {
    // Just the part of WASI that logging needs.
    wit_bindgen::generate!({
        inline: "
            package witgate:sdk;
            world logging {
                import wasi:cli/stderr@0.2.0;
            }
            package wasi:cli@0.2.0 {
                interface stderr {
                    use wasi:io/streams@0.2.0.{output-stream};
                    get-stderr: func() -> output-stream;
                }
            }
            package wasi:io@0.2.0 {
                interface error {
                    resource error;
                }
                interface streams {
                    use error.{error};
                    variant stream-error {
                        last-operation-failed(error),
                        closed,
                    }
                    resource output-stream {
                        blocking-write-and-flush: func(contents: list<u8>) -> result<_, stream-error>;
                    }
                }
            }
        ",
        world: "witgate:sdk/logging",
        generate_all,
    });
}
