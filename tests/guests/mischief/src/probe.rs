//! What a guest can learn through WASI, by the bindings that Rust's own standard library uses.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use wasip2::{
    cli::{environment, stderr, stdin, stdout, terminal_stderr, terminal_stdin, terminal_stdout},
    clocks::{monotonic_clock, wall_clock},
    filesystem::preopens,
    io::{poll::poll, streams::StreamError},
    random::{insecure, insecure_seed, random},
    sockets::{
        instance_network::instance_network, ip_name_lookup::resolve_addresses, network::IpAddressFamily,
        tcp_create_socket::create_tcp_socket, udp_create_socket::create_udp_socket,
    },
};
use witgate_sdk::prelude::*;

pub(crate) fn report() -> Value {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    let now = wall_clock::now();
    json!({
        "seconds": now.seconds,
        "nanoseconds": now.nanoseconds,
        "monotonic": monotonic_clock::now(),
        "random": random::get_random_u64(),
        "calls": CALLS.fetch_add(1, Relaxed) + 1,
    })
}

pub(crate) fn everything() -> Value {
    let input = stdin::get_stdin();
    let output = stdout::get_stdout();
    let closed = |error: Option<StreamError>| match error {
        Some(StreamError::LastOperationFailed(error)) => error.to_debug_string().is_empty(),
        error => matches!(error, Some(StreamError::Closed)),
    };
    let reads = [
        input.read(1).err(),
        input.blocking_read(1).err(),
        input.skip(1).err(),
        input.blocking_skip(1).err(),
        output.splice(&input, 1).err(),
        output.blocking_splice(&input, 1).err(),
    ];
    let writes = [
        output.check_write().map(drop),
        output.write(b"out"),
        output.write_zeroes(1),
        output.blocking_write_zeroes_and_flush(1),
        output.flush(),
        output.blocking_flush(),
        stderr::get_stderr().blocking_write_and_flush(b"err"),
    ];
    let timer = monotonic_clock::subscribe_duration(u64::MAX);
    let terminals = [
        terminal_stdin::get_terminal_stdin().is_some(),
        terminal_stdout::get_terminal_stdout().is_some(),
        terminal_stderr::get_terminal_stderr().is_some(),
    ];
    // The uses of a file or socket are there to be linked: a guest never gets one.
    let directories: Vec<_> = preopens::get_directories().iter().map(|(dir, _)| dir.stat().is_ok()).collect();
    let network = [
        create_tcp_socket(IpAddressFamily::Ipv4).map(|socket| socket.is_listening()),
        create_udp_socket(IpAddressFamily::Ipv4).map(|socket| socket.local_address().is_ok()),
        resolve_addresses(&instance_network(), "localhost").map(|found| found.resolve_next_address().is_ok()),
    ];
    let seed = insecure_seed::insecure_seed();
    json!({
        "environment": environment::get_environment(),
        "arguments": environment::get_arguments(),
        "cwd": environment::initial_cwd(),
        "directories": directories,
        "network": network.map(|result| result.map_err(|error| error.name()).err()),
        "terminal": terminals.contains(&true),
        "input is empty": reads.into_iter().all(closed),
        "output works": writes.iter().all(Result::is_ok),
        "ready": poll(&[&timer, &input.subscribe(), &output.subscribe()]),
        "timer is ready": timer.ready(),
        "resolutions": [monotonic_clock::resolution(), wall_clock::resolution().nanoseconds],
        "random bytes": [random::get_random_bytes(3).len(), insecure::get_insecure_random_bytes(5).len()],
        "random varies": seed.0 != seed.1 && seed.1 != insecure::get_insecure_random_u64(),
    })
}
