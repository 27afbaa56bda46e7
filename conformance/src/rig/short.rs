//! The calls for short messages, with a check of each answer that a host takes on trust.

use super::ledger::Ledger;
use crate::case::{Step, Stop, ensure};
use polyrail_loader::abi::{
    Bytes, ConnectionId, MAX_RUN, SHORT_HEADER, ShortHeader, ShortMessage, ShortRun, Status,
};
use polyrail_loader::driver::{Handler, ShortCalls};

/// Says whether the message was taken.
///
/// # Safety
/// The interface must be open, and the payload readable.
pub(super) unsafe fn send(
    calls: &ShortCalls,
    ledger: &mut Ledger,
    id: ConnectionId,
    bytes: [u8; SHORT_HEADER],
    payload: Bytes,
) -> bool {
    let (state, table) = calls.raw();
    // SAFETY: the caller's promise.
    let status = unsafe { (table.send)(state, id, ShortHeader { bytes }, payload) };
    if ![Status::OK, Status::WOULD_BLOCK].contains(&status) {
        let fault = format!("a short send gave {status:?}, not OK or WOULD_BLOCK");
        ledger.fault.get_or_insert(fault);
    }
    status == Status::OK
}

/// Says whether anything came, unless a progress call is needed.
///
/// # Safety
/// The interface must be open.
pub(super) unsafe fn take(
    calls: &ShortCalls,
    ledger: &mut Ledger,
    most: usize,
) -> Step<Option<bool>> {
    let unwritten = ShortMessage {
        header: ShortHeader {
            bytes: [0; SHORT_HEADER],
        },
        payload: Bytes {
            data: std::ptr::null(),
            length: 0,
        },
    };
    let mut run = ShortRun {
        connection: ConnectionId(u32::MAX),
        count: 0,
        messages: [unwritten; MAX_RUN],
    };
    let (state, table) = calls.raw();
    // SAFETY: the caller's promise.
    match unsafe { (table.take)(state, &raw mut run, most as u32) } {
        Status::OK => {}
        Status::WOULD_BLOCK => return Ok(Some(false)),
        Status::PENDING => return Ok(None),
        other => return Err(Stop::Failed(format!("take failed with {other:?}"))),
    }
    let count = run.count as usize;
    ensure!(
        (1..=most).contains(&count),
        "take delivered {count} messages, when asked for 1 to {most}"
    );
    for ShortMessage { header, payload } in &run.messages[..count] {
        ensure!(!payload.data.is_null(), "take delivered a null payload");
        // SAFETY: it lasts until the next call on the interface, and the ledger makes none.
        let payload = unsafe { std::slice::from_raw_parts(payload.data, payload.length) };
        ledger.message(run.connection, &header.bytes, payload);
    }
    Ok(Some(true))
}
