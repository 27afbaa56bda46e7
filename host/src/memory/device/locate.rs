//! Finding out where a buffer lives.

use super::staged::Run;
use super::{Copier, Staged, Vendor};
use crate::memory::{Buffer, MemoryType, Place, Span};
use crate::{Context, Error, ErrorKind, Result};
use polyrail_loader::abi::{Extent, MemoryKind};
use std::sync::Arc;

impl Context {
    /// The last [`Place`] that needs no question to a module.
    pub(crate) fn trusted_place(&self) -> Place {
        match self.vendors() {
            [] => Place::Unknown,
            _ => Place::Host,
        }
    }

    /// Whether a buffer of unstated type is one range that no module need be asked about again.
    #[inline(never)]
    pub(crate) fn is_known_on_host(&self, buffer: &Buffer) -> bool {
        let (span, known) = (buffer.contiguous(), self.devices().on_host.as_ref());
        buffer.place() == Place::Unknown
            && span
                .zip(known)
                .is_some_and(|(span, known)| known.contains(span.data.addr()))
    }

    /// The module that a memory type names, and the kind that it states.
    pub(super) fn vendor_of(
        &self,
        memory_type: MemoryType,
    ) -> Result<Option<(&Arc<Vendor>, MemoryKind)>> {
        let (name, kind) = match memory_type {
            MemoryType::Device(name) => (name, MemoryKind::DEVICE),
            MemoryType::Managed(name) => (name, MemoryKind::MANAGED),
            _ => return Ok(None),
        };
        if let Some(vendor) = self.vendors().iter().find(|vendor| vendor.name == name) {
            return Ok(Some((vendor, kind)));
        }
        let mut reports = self.modules().reports().iter();
        let why = match reports.rfind(|report| report.name == name) {
            Some(report) => format!("which is {}: {}", report.state, report.reason),
            None => "which was not found; `polyrail modules` lists what is".to_owned(),
        };
        let text = format!("{name} memory needs the module {name}, {why}");
        Err(Error::new(ErrorKind::Unsupported, text))
    }

    /// The GPU allocation that holds an address; `None` for host memory.
    pub(super) fn locate(
        &self,
        address: usize,
        stated: MemoryType,
    ) -> Result<Option<(&Arc<Vendor>, Extent)>> {
        if let Some((vendor, kind)) = self.vendor_of(stated)? {
            let found = vendor.module.classify(address, kind);
            return Ok(Some((vendor, found.map_err(|cause| vendor.error(&cause))?)));
        }
        let mut outcome = Ok(None);
        for vendor in self.vendors().iter().filter(|_| stated != MemoryType::Host) {
            match vendor.module.classify(address, MemoryKind::HOST) {
                Ok(extent) if extent.kind == MemoryKind::HOST => {}
                Ok(extent) => return Ok(Some((vendor, extent))),
                // Where one vendor's memory was, another's may be now.
                Err(cause) => outcome = Err(vendor.error(&cause)),
            }
        }
        outcome
    }

    /// The same for a buffer's bytes, which stay mapped during the call.
    fn locate_bytes(
        &self,
        address: usize,
        stated: MemoryType,
    ) -> Result<Option<(&Arc<Vendor>, Extent)>> {
        let known = self.devices().on_host.as_ref();
        let Some(known) = known.filter(|_| stated == MemoryType::Unknown) else {
            return self.locate(address, stated);
        };
        if known.contains(address) {
            return Ok(None);
        }
        let found = self.locate(address, stated)?;
        if found.is_none() {
            known.note(address);
        }
        Ok(found)
    }

    /// A buffer's module, and its runs; `None` if it is all in host memory.
    pub(super) fn runs_of(&self, buffer: &Buffer) -> Result<Option<(&Arc<Vendor>, Vec<Run>)>> {
        let (mut owner, mut runs) = (None::<&Arc<Vendor>>, Vec::new());
        // The pieces of a list often share a few allocations, each of which is asked about once.
        let mut seen = std::collections::BTreeMap::<usize, Extent>::new();
        for (mut start, mut span) in buffer.spans() {
            let first = runs.len();
            while span.length > 0 {
                let address = span.data.addr();
                let known = seen.range(..=address).next_back().map(|entry| *entry.1);
                let extent = match (known.filter(|it| address - it.base < it.length), owner) {
                    (Some(extent), _) => Some(extent),
                    // Virtual memory goes on in the next mapping, which has an identity of its own.
                    (None, Some(vendor)) if runs.len() > first => {
                        let next = vendor.module.classify(address, MemoryKind::HOST).ok();
                        next.filter(|it| it.kind != MemoryKind::HOST)
                    }
                    (None, _) => match self.locate_bytes(address, buffer.stated())? {
                        Some((vendor, _)) if owner.get_or_insert(vendor).index != vendor.index => {
                            return Err(Error::invalid("a buffer lies on the GPUs of two modules"));
                        }
                        found => found.map(|found| found.1),
                    },
                };
                let Some(extent) = extent else {
                    match runs[first..].last_mut() {
                        // The driver will refuse a copy that gets this far.
                        Some(Run { span: last, .. }) => last.length += span.length,
                        None if owner.is_none() && buffer.contiguous().is_some() => {}
                        None => runs.push(Run {
                            start,
                            span,
                            extent: Extent::HOST,
                        }),
                    }
                    break;
                };
                let left = extent.length.checked_sub(address.wrapping_sub(extent.base));
                let length = left
                    .filter(|&left| left > 0)
                    .map_or(span.length, |it| it.min(span.length));
                seen.insert(extent.base, extent);
                runs.push(Run {
                    start,
                    span: Span::new(span.data, length),
                    extent,
                });
                span = Span::new(span.data.wrapping_add(length), span.length - length);
                start += length;
            }
        }
        Ok(owner.map(|vendor| (vendor, runs)))
    }

    /// Settles where a buffer lives. If that is a GPU, `copier` gives the queue for its copies.
    pub(crate) fn classify(
        &self,
        buffer: &mut Buffer,
        copier: impl FnOnce(&Vendor) -> Arc<Copier>,
    ) -> Result<()> {
        let found = self.runs_of(buffer)?;
        buffer.settle(found.map(|(vendor, runs)| Staged::new(vendor, copier(vendor), runs)));
        Ok(())
    }
}
