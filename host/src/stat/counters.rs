//! The rows of the counters that a plugin declares.

#![forbid(unsafe_code)]

use super::figures::Kind;
use super::sheet::{Row, Sheet};
use polyrail_loader::abi::MAX_COUNTERS;
use polyrail_loader::driver::Interface;

/// One interface's counters. The rows are made at the first look.
#[derive(Default)]
pub(super) struct CounterRows(Option<Vec<Row>>);

impl CounterRows {
    pub fn update(&mut self, sheet: &Sheet, parent: &Row, interface: &mut Interface) {
        let rows = self.0.get_or_insert_with(|| {
            let counters = interface
                .transport()
                .counters()
                .into_iter()
                .take(MAX_COUNTERS);
            let row = |it: polyrail_loader::driver::CounterInfo| {
                let row = sheet.row(Kind::Counter, Some(parent), &[0, it.is_total.into()]);
                row.labelled(&format!("{}\0{}", it.name, it.help))
            };
            counters.map(row).collect()
        });
        let values = &mut [0; MAX_COUNTERS][..rows.len()];
        interface.read_counters(values);
        for (row, value) in rows.iter().zip(values) {
            row.set(0, &[*value]);
        }
    }
}
