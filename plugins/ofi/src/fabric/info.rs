//! Asking libfabric what a provider offers.

use super::library::text;
use super::sys::{self, fi_info};
use super::{Code, Library, guest};
use polyrail_plugin_api::{Error, Result};
use std::ffi::{CString, c_int};
use std::net::IpAddr;
use std::ptr::{NonNull, null, null_mut};

/// What to ask for, besides reliable messages.
#[derive(Clone, Copy, Debug)]
pub struct Wants {
    pub rma: bool,
    pub gpu_memory: bool,
}

/// One `fi_info`: a way to use one device.
pub struct Info {
    pub(super) library: &'static Library,
    raw: NonNull<fi_info>,
}

// SAFETY: it is plain data, which never changes once it is shared.
unsafe impl Send for Info {}
// SAFETY: as for `Send`.
unsafe impl Sync for Info {}

impl Info {
    /// What `provider` offers, best first. It is empty if the provider is missing or has no device.
    pub fn find(library: &'static Library, provider: &str, wants: Wants) -> Result<Vec<Self>> {
        let name = CString::new(provider).map_err(Error::invalid)?;
        let (hints, mut list) = (Self::copy(library, null())?, null_mut());
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        // SAFETY: a new `fi_info` has every group of attributes, and `fi_freeinfo` frees the name.
        let found = unsafe {
            let raw = &mut *hints.raw();
            raw.caps = sys::FI_MSG | flag(wants.rma, sys::FI_RMA);
            raw.caps |= flag(wants.gpu_memory, sys::FI_HMEM);
            raw.mode = sys::FI_CONTEXT | sys::FI_CONTEXT2;
            (*raw.ep_attr).r#type = sys::FI_EP_RDM;
            (*raw.fabric_attr).prov_name = libc::strdup(name.as_ptr());
            let domain = &mut *raw.domain_attr;
            domain.threading = sys::FI_THREAD_DOMAIN;
            domain.data_progress = sys::FI_PROGRESS_MANUAL;
            domain.resource_mgmt = sys::FI_RM_ENABLED;
            domain.mr_mode = sys::FI_MR_LOCAL
                | sys::FI_MR_RAW
                | sys::FI_MR_VIRT_ADDR
                | sys::FI_MR_ALLOCATED
                | sys::FI_MR_PROV_KEY
                | sys::FI_MR_MMU_NOTIFY
                | sys::FI_MR_ENDPOINT
                | sys::FI_MR_HMEM;
            guest::keeping_handlers(|| {
                (library.getinfo)(library.api(), null(), null(), 0, raw, &mut list)
            })
        };
        match Code::check(found) {
            Ok(()) => guest::decline_caching(library),
            Err(Code(sys::FI_ENODATA)) => {}
            Err(code) => return Err(code.while_doing("libfabric cannot list its devices")),
        }
        let mut infos = Vec::new();
        while let Some(raw) = NonNull::new(list) {
            // SAFETY: each entry is an allocation of its own, which is freed alone once unlinked.
            list = unsafe { std::mem::replace(&mut (*raw.as_ptr()).next, null_mut()) };
            infos.push(Self { library, raw });
        }
        Ok(infos)
    }

    fn copy(library: &'static Library, of: *const fi_info) -> Result<Self> {
        // SAFETY: both callers pass null or a live entry.
        let raw = NonNull::new(unsafe { (library.dupinfo)(of) });
        let raw = raw.ok_or_else(|| Code(libc::ENOMEM).while_doing("libfabric failed"))?;
        Ok(Self { library, raw })
    }

    /// A copy to give to a provider, since some write to it.
    pub(super) fn duplicate(&self) -> Result<Self> {
        Self::copy(self.library, self.raw())
    }

    pub fn library(&self) -> &'static Library {
        self.library
    }

    pub(super) fn raw(&self) -> *mut fi_info {
        self.raw.as_ptr()
    }

    fn get(&self) -> &fi_info {
        // SAFETY: it lives as long as `self`.
        unsafe { self.raw.as_ref() }
    }

    pub(super) fn domain(&self) -> &sys::fi_domain_attr {
        // SAFETY: every entry has these attributes.
        unsafe { &*self.get().domain_attr }
    }

    /// The provider, with any that is layered on it, as in `verbs;ofi_rxm`.
    pub fn provider(&self) -> String {
        // SAFETY: every entry has these attributes.
        unsafe { text((*self.get().fabric_attr).prov_name) }
    }

    pub fn fabric_name(&self) -> String {
        // SAFETY: every entry has these attributes.
        unsafe { text((*self.get().fabric_attr).name) }
    }

    pub fn domain_name(&self) -> String {
        // SAFETY: it is null or a string.
        unsafe { text(self.domain().name) }
    }

    pub fn longest_message(&self) -> usize {
        // SAFETY: every entry has these attributes.
        unsafe { (*self.get().ep_attr).max_msg_size }
    }

    /// The longest message that the provider copies during the call.
    pub fn longest_inject(&self) -> usize {
        // SAFETY: every entry has these attributes.
        unsafe { (*self.get().tx_attr).inject_size }
    }

    /// How many sends, and how many receives, may be posted at once.
    pub fn depths(&self) -> (usize, usize) {
        // SAFETY: every entry has these attributes.
        unsafe { ((*self.get().tx_attr).size, (*self.get().rx_attr).size) }
    }

    pub fn has_rma(&self) -> bool {
        self.get().caps & sys::FI_RMA != 0
    }

    pub fn takes_gpu_memory(&self) -> bool {
        self.get().caps & sys::FI_HMEM != 0
    }

    pub fn needs_local_regions(&self) -> bool {
        self.has_mode(sys::FI_MR_LOCAL)
    }

    pub(super) fn has_mode(&self, mode: c_int) -> bool {
        self.domain().mr_mode & mode != 0
    }

    /// Whether an endpoint's name is text, whose length varies.
    pub(super) fn has_text_names(&self) -> bool {
        self.get().addr_format == sys::FI_ADDR_STR
    }

    /// The device's IP address, if that is how the provider addresses it.
    pub fn ip(&self) -> Option<IpAddr> {
        let info = self.get();
        let formats = [sys::FI_SOCKADDR, sys::FI_SOCKADDR_IN, sys::FI_SOCKADDR_IN6];
        if !formats.contains(&info.addr_format) || info.src_addr.is_null() {
            return None;
        }
        // SAFETY: the address has that length.
        let bytes = unsafe { std::slice::from_raw_parts(info.src_addr, info.src_addrlen) };
        match c_int::from(u16::from_ne_bytes(*bytes.first_chunk()?)) {
            libc::AF_INET => Some(IpAddr::from(*bytes.get(4..)?.first_chunk::<4>()?)),
            libc::AF_INET6 => Some(IpAddr::from(*bytes.get(8..)?.first_chunk::<16>()?)),
            _ => None,
        }
    }

    pub fn pci_bus_id(&self) -> Option<String> {
        // SAFETY: each pointer is null or lives as long as `self`.
        let bus = unsafe { self.get().nic.as_ref()?.bus_attr.as_ref()? };
        let pci = &bus.attr;
        (bus.bus_type == sys::FI_BUS_PCI).then(|| {
            let (domain, bus) = (pci.domain_id, pci.bus_id);
            format!(
                "{domain:04x}:{bus:02x}:{:02x}.{:x}",
                pci.device_id, pci.function_id
            )
        })
    }

    fn link(&self) -> Option<&sys::fi_link_attr> {
        // SAFETY: each pointer is null or lives as long as `self`.
        unsafe { self.get().nic.as_ref()?.link_attr.as_ref() }
    }

    pub fn bits_per_second(&self) -> Option<u64> {
        Some(self.link()?.speed as u64).filter(|&speed| speed > 0)
    }

    pub fn is_down(&self) -> bool {
        (self.link()).is_some_and(|link| link.state == sys::FI_LINK_DOWN)
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the library allocated it, and it is in no list.
        unsafe { (self.library.freeinfo)(self.raw()) }
    }
}
