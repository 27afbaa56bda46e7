//! Shims of receipts.

use super::{catch, interface::Opened, report, transport::Started};
use crate::abi::{Doubt, ErrorText, InterfaceState, Question, ReceiptsTable, TransportState};
use crate::optional::Receipts;
use crate::{ConnectionId, Status};

pub(crate) fn table<T: Receipts>() -> ReceiptsTable {
    ReceiptsTable {
        doubts: doubts::<T>,
        receipt: receipt::<T>,
    }
}

unsafe extern "C" fn doubts<T: Receipts>(
    state: *mut InterfaceState,
    connection: ConnectionId,
    question: *mut Question,
    doubts: *mut Doubt,
    room: usize,
    count: *mut usize,
) -> Status {
    // SAFETY: the state is live. A panic here is reported by the next progress call.
    let opened = unsafe { &mut *state.cast::<Opened<T::Interface>>() };
    match opened.quietly(|interface| T::doubts(interface, connection)) {
        Some(Ok((asked, found))) => {
            // SAFETY: the host's pointers are writable, and its array has that many places.
            unsafe {
                question.write(asked);
                count.write(found.len());
                for (place, doubt) in found.into_iter().take(room).enumerate() {
                    doubts.add(place).write(doubt);
                }
            }
            Status::OK
        }
        Some(Err(error)) => error.status(),
        None => Status::PANICKED,
    }
}

unsafe extern "C" fn receipt<T: Receipts>(
    state: *mut TransportState,
    device: u32,
    question: *const Question,
    receipt: *mut u64,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live, and the host's pointers are valid during the call.
    unsafe {
        let transport = &Started::<T>::of(state).transport;
        let answered = catch(|| transport.receipt(device as usize, *question));
        let written = answered.map(|answer| receipt.write(answer));
        report(written.map(|()| Status::OK), error)
    }
}
