//! A key to a peer's memory.

use super::census::Counted;
use super::region::Grant;
use super::{Atomic, Buffer, Permissions, Use};
use crate::wire::{AtomicDomain, KeyContents, Refusal, SEAL_LENGTH};
use crate::{Context, Result};
use polyrail_loader::driver::Attachment;
use std::sync::atomic::{Ordering, fence};
use std::{fmt, ptr::NonNull, sync::Arc};

/// Grants access to a peer's [`Memory`](crate::Memory). Clones share one mapping.
///
/// ```
/// # let context = polyrail::Context::new()?;
/// # let worker = polyrail::Worker::new(&context)?;
/// # let endpoint = worker.connect(worker.address())?;
/// let memory = context.register(b"hello".to_vec(), polyrail::Permissions::READ)?;
/// let key = worker.remote_key(&memory.key())?;
/// assert_eq!(endpoint.get(&key, 0, vec![0; key.len()]).wait()?.buffer, b"hello");
/// # Ok::<(), polyrail::Error>(())
/// ```
#[derive(Clone)]
pub struct RemoteKey(Arc<Inner>);

struct Inner {
    grant: Grant,
    attachment: Option<Attachment>,
    contents: KeyContents,
    _counted: Counted,
}

impl RemoteKey {
    pub(crate) fn unpack(context: &Context, bytes: &[u8]) -> Result<Self> {
        let _counted = Counted::admit("cannot unpack another key")?;
        let contents = KeyContents::unpack(bytes)?;
        let permissions = Permissions {
            read: contents.readable,
            write: contents.writable,
        };
        let grant = Grant {
            address: contents.address,
            length: contents.length,
            permissions,
        };
        Ok(Self(Arc::new(Inner {
            grant,
            attachment: attach(context, &contents),
            contents,
            _counted,
        })))
    }

    /// Checks a packed key, and gives it without whatever follows it.
    pub fn repack(bytes: &[u8]) -> Result<Vec<u8>> {
        Ok(KeyContents::unpack(bytes)?.pack())
    }

    /// The packed key that it was read from.
    pub fn pack(&self) -> Vec<u8> {
        self.contents().pack()
    }

    /// The length of the packed key that starts with these bytes.
    pub fn length_from_prefix(prefix: &[u8; SEAL_LENGTH]) -> Result<usize> {
        KeyContents::length_from_prefix(prefix)
    }

    /// The memory's address in its owner's process.
    #[inline]
    pub fn address(&self) -> u64 {
        self.0.grant.address
    }

    /// What its owner lets peers do.
    pub fn permissions(&self) -> Permissions {
        self.0.grant.permissions
    }

    /// The memory's length.
    pub fn len(&self) -> usize {
        self.0.grant.length as usize
    }

    /// Whether the memory has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The same for all keys to one memory, and different for any other.
    #[inline(always)]
    pub fn region_id(&self) -> u64 {
        self.0.contents.region
    }

    /// The memory's first byte, if the peer is on this machine and allocated it.
    ///
    /// The pointer is valid while this key lives. After the owner's release it reaches dead pages.
    pub fn direct_pointer(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.0.attachment.as_ref()?.data().cast())
    }

    #[inline(always)]
    pub(crate) fn contents(&self) -> &KeyContents {
        &self.0.contents
    }

    /// Checks an access against what the key grants.
    #[inline(always)]
    pub(crate) fn check(&self, address: u64, length: usize, access: Use) -> Result<(), Refusal> {
        self.0.grant.check(address, length as u64, access).map(drop)
    }

    /// Whether such an access is a plain instruction.
    #[inline(always)]
    pub(crate) fn is_direct(&self, access: Use) -> bool {
        let device_only =
            access == Use::Atomic && matches!(self.0.contents.atomics, AtomicDomain::Device(_));
        self.0.attachment.is_some() && !device_only
    }

    #[inline(always)]
    fn locate(&self, address: u64, length: usize, access: Use) -> Result<*mut u8, Refusal> {
        let offset = self.0.grant.check(address, length as u64, access)?;
        let data = self.live_attachment()?.data();
        Ok(data.cast::<u8>().wrapping_add(offset))
    }

    #[inline(always)]
    fn live_attachment(&self) -> Result<&Attachment, Refusal> {
        let attachment = self.0.attachment.as_ref();
        (attachment.filter(|it| it.is_alive())).ok_or(Refusal::Released)
    }

    #[inline(always)]
    pub(crate) fn put_direct(&self, address: u64, source: &Buffer) -> Result<(), Refusal> {
        let target = self.locate(address, source.len(), Use::Write)?;
        // SAFETY: the range is within the grant, which `attach` checked against the mapping.
        unsafe { source.copy_to(target) };
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn get_direct(&self, address: u64, target: &Buffer) -> Result<(), Refusal> {
        let source = self.locate(address, target.len(), Use::Read)?;
        // SAFETY: as in `put_direct`.
        unsafe { target.copy_from(source) };
        fence(Ordering::Acquire);
        // A release during the copy may have freed the pages under it.
        self.live_attachment().map(drop)
    }

    #[inline(always)]
    pub(crate) fn atomic_direct(&self, address: u64, atomic: Atomic) -> Result<u64, Refusal> {
        let word = self.locate(address, atomic.width.into(), Use::Atomic)?;
        // SAFETY: as in `put_direct`; the address is aligned, and so is the word, since `attach`
        // checked that both mappings are.
        Ok(unsafe { atomic.apply(word) })
    }
}

fn attach(context: &Context, key: &KeyContents) -> Option<Attachment> {
    let mut transports = context
        .resources()
        .iter()
        .map(|resource| &resource.transport);
    let transport = transports.find(|transport| {
        key.host == context.host() && transport.name() == key.sharing_transport
    })?;
    let attachment = Attachment::new(transport, &key.sharing_key)
        .inspect_err(|error| {
            polyrail_log::info!("a local peer's memory will be reached by messages: {error}")
        })
        .ok()?;
    let aligned = (attachment.data().addr() as u64 | key.address).is_multiple_of(8);
    (aligned && attachment.data().len() as u64 >= key.length).then_some(attachment)
}

impl fmt::Debug for RemoteKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "RemoteKey({} bytes at {:#x})",
            self.len(),
            self.address()
        )
    }
}
