//! The rows of `operations.c`, by the same method: two workers in one thread, the best of 20 batches.

use anyhow::Result;
use polyrail::{ActiveOptions, Atomic, AtomicOp, Context, Mode, Permissions, Request, Worker};
use rustix::time::{ClockId, clock_gettime};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

const TAG: u64 = 7;
const BATCHES: usize = 20;
const WARM_UP: u32 = 2000;

/// The first byte of the last active message.
static HANDLED: AtomicU8 = AtomicU8::new(0);

type Handler<M> = fn(polyrail::ActiveMessage<M>);

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

/// Times an operation, which is given a byte to carry and gives back the one that arrived.
#[inline(never)]
fn row(name: &str, mut operation: impl FnMut(u8) -> u8) {
    let mut serial = 0_u8;
    let mut batch = |count: u32| {
        let start = cpu_seconds();
        for _ in 0..count {
            serial = serial.wrapping_add(1);
            assert!(operation(serial) == serial, "{name}: wrong data");
        }
        (cpu_seconds() - start) / f64::from(count)
    };
    let count = (1e-3 / batch(WARM_UP)) as u32 + 20;
    let best = (0..BATCHES).map(|_| batch(count)).fold(f64::MAX, f64::min);
    println!("{name:<16} {:9.1} ns", best * 1e9);
}

/// Progresses one worker, and the other when that is idle, until a request ends.
#[inline(always)]
fn finish<B: Send, M: Mode>(mut request: Request<B, M>, [first, second]: [&Worker<M>; 2]) -> B {
    while !request.is_done() {
        _ = first.progress() || second.progress();
    }
    request.wait().unwrap().buffer
}

#[inline(always)]
fn stamped(buffer: &mut Vec<u8>, serial: u8) -> Vec<u8> {
    buffer[0] = serial;
    std::mem::take(buffer)
}

pub fn run<M: polyrail::Holds<Handler<M>>>(
    size: usize,
    open: fn(&Context) -> polyrail::Result<Worker<M>>,
) -> Result<()> {
    let context = Context::new()?;
    let (origin, target) = (open(&context)?, open(&context)?);
    let (forward, backward) = (
        origin.connect(target.address())?,
        target.connect(origin.address())?,
    );
    let (there, here) = ([&target, &origin], [&origin, &target]);
    finish(forward.flush(), there);
    finish(backward.flush(), there);
    let (mut outgoing, mut incoming) = (vec![0; size], vec![0; size]);
    let take = std::mem::take::<Vec<u8>>;

    row("tag-posted", |serial| {
        let receive = target.receive(TAG, !0, take(&mut incoming));
        let send = forward.send(TAG, stamped(&mut outgoing, serial));
        (incoming, outgoing) = (finish(receive, there), finish(send, here));
        incoming[0]
    });
    row("tag-unexpected", |serial| {
        let send = forward.send(TAG, stamped(&mut outgoing, serial));
        target.progress();
        let receive = target.receive(TAG, !0, take(&mut incoming));
        (incoming, outgoing) = (finish(receive, there), finish(send, here));
        incoming[0]
    });
    row("tag-sync", |serial| {
        let receive = target.receive(TAG, !0, take(&mut incoming));
        let send = forward.send_sync(TAG, stamped(&mut outgoing, serial));
        (incoming, outgoing) = (finish(receive, there), finish(send, here));
        incoming[0]
    });
    let handler: Handler<M> = |message| {
        let data = message.data().expect("it is sent eagerly");
        HANDLED.store(data[0], Relaxed);
    };
    target.on_message(0, 1, handler)?;
    row("am", |serial| {
        let payload = stamped(&mut outgoing, serial);
        let send = forward.send_active(0, &[], payload, ActiveOptions::default().eager());
        while HANDLED.load(Relaxed) != serial {
            _ = target.progress() || origin.progress();
        }
        outgoing = finish(send, here);
        serial
    });
    row("stream", |serial| {
        let receive = backward.receive_stream_exact(take(&mut incoming));
        let send = forward.send_stream(stamped(&mut outgoing, serial));
        (incoming, outgoing) = (finish(receive, there), finish(send, here));
        incoming[0]
    });

    let memory = context.register(vec![0; size.max(8)], Permissions::READ_WRITE)?;
    let key = origin.remote_key(&memory.packed_key())?;
    let exposed = memory.as_ptr();
    row("put-flush", |serial| {
        let put = forward.put(&key, 0, stamped(&mut outgoing, serial));
        finish(forward.flush(), there);
        outgoing = finish(put, there);
        // SAFETY: the memory lives, and no operation on it is under way.
        unsafe { exposed.read_volatile() }
    });
    row("get", |serial| {
        // SAFETY: as above.
        unsafe { exposed.write_volatile(serial) };
        incoming = finish(forward.get(&key, 0, take(&mut incoming)), there);
        incoming[0]
    });
    memory.write(0, &1_u64.to_ne_bytes())?;
    row("fetch-add64", |_| {
        finish(
            forward.fetch_atomic(&key, 0, Atomic::u64(AtomicOp::Add, 1)),
            there,
        ) as u8
    });
    Ok(())
}
