//! The calls that describe an object on a `FILE`.

use crate::barrier::barrier;
use crate::context::Context;
use crate::pointer::{File, Handle, Text};
use crate::status::{Result, invalid, unsupported};
use crate::worker::{Endpoint, Worker};
use polyrail::Permissions;

fn print(file: File, title: &str, lines: impl IntoIterator<Item = String>) -> Result {
    let mut text = format!("#\n# {title}\n#\n");
    text.extend(lines.into_iter().map(|line| format!("#      {line}\n")));
    file.write(&(text + "#\n"))
}

/// Open MPI decides whether to use UCX by looking for these names.
fn ucx_name(transport: &str) -> &str {
    match transport {
        "shm" => "posix",
        "rc" => "rc_verbs",
        "ud" => "ud_verbs",
        "gni" => "ugni_smsg",
        other => other,
    }
}

/// The `resource` lines have UCX's form and transport names, which Open MPI reads.
#[unsafe(no_mangle)]
extern "C" fn ucp_context_print_info(context: Handle<Context>, file: File) {
    barrier(|| {
        let context = context.get()?;
        let mut names = vec!["self/memory".to_owned()];
        for (transport, device) in polyrail::raw::devices(&context.host) {
            names.push(format!("{}/{device}", ucx_name(transport)));
        }
        for gpu in polyrail::raw::gpu_modules(&context.host) {
            names.extend(["copy", "ipc"].map(|way| format!("{gpu}_{way}/{gpu}")));
        }
        let lines = (names.iter().enumerate())
            .map(|(n, name)| format!("resource {n:<2} :  md {n:<2} dev {n:<2} flags -- {name}"));
        let title = format!("UCP context (Polyrail {})", env!("CARGO_PKG_VERSION"));
        print(file, &title, lines)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_print_info(worker: Handle<Worker>, file: File) {
    barrier(|| {
        let worker = worker.get()?;
        let address = worker.with(|engine| engine.address().clone());
        let line = format!("address: {} bytes, {address:?}", address.as_bytes().len());
        print(file, &format!("UCP worker {:?}", worker.name), [line])
    })
}

/// Prints the lanes, the protocols, and why each other candidate lost.
#[unsafe(no_mangle)]
extern "C" fn ucp_ep_print_info(endpoint: Handle<Endpoint>, file: File) {
    barrier(|| {
        let _lock = endpoint.parts()?.0.lock();
        let report = endpoint.lanes()?;
        let lanes = report.lanes.iter().enumerate().map(|(index, lane)| {
            let roles = Vec::from_iter(lane.roles.iter().map(ToString::to_string)).join(" ");
            format!("lane[{index}]: {}/{} {roles}", lane.transport, lane.device)
        });
        let protocols = (report.protocols.iter())
            .map(|range| format!("from {} bytes: {}", range.from, range.protocol));
        let rejected = report.rejected.iter().map(|why| format!("not {why}"));
        let title = format!("UCP endpoint {:?}", endpoint.get()?.name.borrow());
        print(file, &title, lanes.chain(protocols).chain(rejected))
    })
}

/// Takes host memory only.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_print_info(size: Text, context: Handle<Context>, file: File) {
    barrier(|| {
        let given = size.get()?;
        let (size, kind) = given.split_once(',').unwrap_or((&given, "host"));
        if kind != "host" {
            return Err(unsupported("describing memory other than the host's"));
        }
        let size = polyrail_config::parse_size(size)
            .ok_or_else(|| invalid(format_args!("{size:?} is not a size such as 64k")))?;
        let memory = (context.get()?.host).allocate(size as usize, Permissions::READ_WRITE)?;
        let lines = [
            format!("allocated {size} bytes at {:p}", memory.as_ptr()),
            format!("rkey size: {}", memory.packed_key().len()),
        ];
        print(file, "UCP memory allocation", lines)
    })
}
