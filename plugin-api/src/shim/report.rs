//! Shims of the counters and checks tables.

use super::interface::Opened;
use super::{catch, greet, report};
use crate::Status;
use crate::abi::{
    Bytes, ChecksTable, CounterInfo, CountersTable, ErrorText, Findings, InterfaceState, Startup,
    TransportState,
};
use crate::report::{Checks, Counters};

pub(crate) fn counters_table<I: Counters>() -> CountersTable {
    unsafe extern "C" fn list<I: Counters>(
        _: *mut TransportState,
        counters: *mut *const CounterInfo,
    ) -> usize {
        // SAFETY: the pointer is valid during the call, and a `Counter` is a `CounterInfo`.
        unsafe { *counters = I::COUNTERS.as_ptr().cast() };
        I::COUNTERS.len()
    }

    unsafe extern "C" fn read<I: Counters>(
        state: *mut InterfaceState,
        values: *mut u64,
        count: usize,
    ) {
        // SAFETY: the state is live, and no other call is using it.
        let opened = unsafe { &mut *state.cast::<Opened<I>>() };
        opened.quietly(|interface| {
            for index in 0..count.min(I::COUNTERS.len()) {
                // SAFETY: the host has room for `count` values.
                unsafe { values.add(index).write(interface.counter(index)) };
            }
        });
    }

    CountersTable {
        list: list::<I>,
        read: read::<I>,
    }
}

pub(crate) fn checks_table<C: Checks>() -> ChecksTable {
    unsafe extern "C" fn run<C: Checks>(
        startup: *const Startup,
        findings: *const Findings,
        error: *mut ErrorText,
    ) -> Status {
        // SAFETY: the host's pointers are valid during the call.
        unsafe {
            let result = catch(|| {
                for (severity, text) in C::check(&greet(startup))? {
                    ((*findings).add)((*findings).state, severity, Bytes::of(text.as_bytes()));
                }
                Ok(Status::OK)
            });
            report(result, error)
        }
    }

    ChecksTable { run: run::<C> }
}
