//! An open device, and the memory that is registered with it.

use super::sys::{self, Padded, fid_domain, fid_fabric, fid_mr};
use super::{Code, Endpoint, Fid, Gpu, Info, Neighbours, guest};
use polyrail_plugin_api::optional::Access;
use polyrail_plugin_api::{Error, Result};
use std::ffi::c_void;
use std::hash::{BuildHasher, RandomState};
use std::ptr::null_mut;

/// Everything made from it must be dropped first, by a thread that could borrow it mutably.
pub struct Domain {
    pub(super) domain: Fid<fid_domain>,
    pub(super) fabric: Fid<fid_fabric>,
    pub(super) info: Info,
    secret: RandomState,
    draws: u64,
}

/// Memory to register.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub address: usize,
    pub length: usize,
    pub gpu: Option<Gpu>,
    /// A dma-buf's descriptor, and where the memory starts in it.
    pub dmabuf: Option<(i32, u64)>,
}

impl Place {
    pub fn on_host(address: usize, length: usize) -> Self {
        Self {
            address,
            length,
            gpu: None,
            dmabuf: None,
        }
    }
}

/// What an operation passes to say which registration its local memory has: a `desc`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Local(pub usize);

impl Local {
    #[inline]
    pub(super) fn raw(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// Registered memory, until this is dropped.
pub struct MemoryRegion(Fid<fid_mr>);

impl MemoryRegion {
    pub fn local(&self) -> Local {
        // SAFETY: the region is open, and the field does not change.
        Local(unsafe { (*self.0.raw()).mem_desc }.expose_provenance())
    }
}

impl Domain {
    pub fn open(info: &Info) -> Result<Self> {
        let info = info.duplicate()?;
        // SAFETY: the information came from the library, and outlives what is opened with it.
        let opened = guest::keeping_handlers(|| unsafe {
            let attributes = (*info.raw()).fabric_attr;
            let fabric = Fid::open(|made| (info.library.fabric)(attributes, made, null_mut()))?;
            let open = (*(*fabric.raw()).ops).domain;
            let domain = Fid::open(|made| open(fabric.raw(), info.raw(), made, null_mut()))?;
            Ok((domain, fabric))
        });
        let (domain, fabric) = opened.map_err(|code: Code| {
            code.while_doing(&format!("libfabric cannot open {}", info.domain_name()))
        })?;
        let neighbours = Neighbours::of(&info.provider());
        let mut domain = Self {
            domain: domain.among(&neighbours),
            fabric: fabric.among(&neighbours),
            info,
            secret: RandomState::new(),
            draws: 0,
        };
        if domain.info.provider() == "cxi" {
            domain.use_local_regions();
        }
        Ok(domain)
    }

    /// Unless told this, cxi ignores a transfer's local region, and maps its memory once more.
    fn use_local_regions(&mut self) {
        let (fid, mut table) = (self.domain.fid(), std::ptr::null());
        // SAFETY: the table of that name has this layout, and the domain is borrowed.
        unsafe {
            if ((*(*fid).ops).ops_open)(fid, c"dom_ops_v3".as_ptr(), 0, &mut table, null_mut()) == 0
            {
                ((*table.cast::<sys::fi_cxi_dom_ops>()).enable_hybrid_mr_desc)(fid, true);
            }
        }
    }

    pub fn info(&self) -> &Info {
        &self.info
    }

    /// A number that peers cannot guess. It costs no system call, as each transfer may need some.
    pub fn draw(&mut self) -> u64 {
        self.draws += 1;
        self.secret.hash_one(self.draws)
    }

    /// Whether an endpoint can use this local memory only through a region bound to that endpoint.
    pub fn binds_local(&self, is_gpu: bool) -> bool {
        let has = |mode| self.info.has_mode(mode);
        has(sys::FI_MR_ENDPOINT) && (has(sys::FI_MR_LOCAL) || is_gpu && has(sys::FI_MR_HMEM))
    }

    /// Registers memory for puts and gets. Peers reach it through `endpoint`.
    ///
    /// # Safety
    /// Until the result is dropped, peers may touch the memory as `access` allows.
    pub unsafe fn register<T>(
        &mut self,
        endpoint: &Endpoint<T>,
        place: Place,
        access: Access,
    ) -> Result<MemoryRegion> {
        let rights = [
            (Access::LOCAL_WRITE, sys::FI_READ),
            (Access::REMOTE_READ, sys::FI_REMOTE_READ),
            (Access::REMOTE_WRITE, sys::FI_REMOTE_WRITE),
        ];
        let rights = rights.iter().filter(|right| access.contains(right.0));
        let rights = rights.fold(sys::FI_WRITE, |all, right| all | right.1);
        self.register_with(endpoint, place, rights)
    }

    pub(super) fn register_with<T>(
        &mut self,
        endpoint: &Endpoint<T>,
        place: Place,
        rights: u64,
    ) -> Result<MemoryRegion> {
        let span = libc::iovec {
            iov_base: std::ptr::with_exposed_provenance_mut(place.address),
            iov_len: place.length,
        };
        let dmabuf = place.dmabuf.map(|(fd, offset)| sys::fi_mr_dmabuf {
            fd,
            offset,
            len: place.length,
            base_addr: place.address.wrapping_sub(offset as usize),
        });
        // SAFETY: it holds only numbers and pointers.
        let mut padded = unsafe { Padded::<sys::fi_mr_attr>::zeroed() };
        let (attributes, flags) = (
            &mut padded.0,
            dmabuf.as_ref().map_or(0, |_| sys::FI_MR_DMABUF),
        );
        attributes.mr_iov = match &dmabuf {
            Some(dmabuf) => std::ptr::from_ref(dmabuf).cast(),
            None => std::ptr::from_ref(&span).cast(),
        };
        (attributes.iov_count, attributes.access) = (1, rights);
        if let Some(gpu) = place.gpu {
            (attributes.iface, attributes.device.ordinal) = (gpu.interface, gpu.ordinal);
        }

        let failed =
            |code: Code| code.while_doing(&format!("cannot register {} bytes", place.length));
        let mut tries = 0..16;
        let region = loop {
            if !self.info.has_mode(sys::FI_MR_PROV_KEY) {
                // A random key, so that a stale one names no later region.
                let bits = 8 * self.info.domain().mr_key_size.clamp(1, 8);
                padded.0.requested_key = self.draw() >> (64 - bits);
            }
            let attributes = (&raw const padded).cast();
            // SAFETY: the attributes outlive the call, and the domain is borrowed.
            match unsafe {
                let register = (*(*self.domain.raw()).mr).regattr;
                Fid::open(|made| register(self.domain.fid(), attributes, flags, made))
            } {
                Err(Code(sys::FI_ENOKEY)) if tries.next().is_some() => {}
                result => break result.map_err(failed)?,
            }
        };
        if self.info.has_mode(sys::FI_MR_ENDPOINT) {
            // SAFETY: both are open, the domain is borrowed, and enabling takes no argument.
            unsafe {
                region.bind(endpoint.fid(), 0).map_err(failed)?;
                region.control(sys::FI_ENABLE, null_mut()).map_err(failed)?;
            }
        }
        Ok(MemoryRegion(region))
    }

    /// What a peer needs for a region at `address`: the number by which it names the first byte,
    /// and a key of at most `longest` bytes.
    pub fn export(
        &mut self,
        region: &MemoryRegion,
        address: usize,
        longest: usize,
    ) -> Result<(u64, Vec<u8>)> {
        let mut base = match self.info.has_mode(sys::FI_MR_VIRT_ADDR) {
            true => address as u64,
            false => 0,
        };
        if !self.info.has_mode(sys::FI_MR_RAW) {
            // SAFETY: the region is open.
            return Ok((base, unsafe { (*region.0.raw()).key }.to_le_bytes().into()));
        }
        let (mut key, mut length) = (vec![0; longest], longest);
        let mut raw = sys::fi_mr_raw_attr {
            flags: 0,
            base_addr: &mut base,
            raw_key: key.as_mut_ptr(),
            key_size: &mut length,
        };
        // SAFETY: the pointers outlive the call, and the domain is borrowed.
        unsafe { region.0.control(sys::FI_GET_RAW_MR, (&raw mut raw).cast()) }
            .map_err(|code| code.while_doing("cannot get a region's key"))?;
        key.truncate(length);
        Ok((base, key))
    }

    /// The number for a key that a peer exported. Give it to [`forget`](Self::forget) after use.
    pub fn import(&mut self, base: u64, key: &[u8]) -> Result<u64> {
        if !self.info.has_mode(sys::FI_MR_RAW) {
            let number = key.try_into().map(u64::from_le_bytes);
            return number.map_err(|_| Error::invalid("the peer's key is damaged"));
        }
        let mut number = 0;
        let mut raw = sys::fi_mr_map_raw {
            flags: 0,
            base_addr: base,
            raw_key: key.as_ptr(),
            key_size: key.len(),
            key: &mut number,
        };
        // SAFETY: the pointers outlive the call, and the domain is borrowed.
        unsafe { (self.domain).control(sys::FI_MAP_RAW_MR, (&raw mut raw).cast()) }
            .map_err(|code| Error::invalid(format!("the peer's key is refused: {code}")))?;
        Ok(number)
    }

    pub fn forget(&mut self, mut key: u64) {
        if self.info.has_mode(sys::FI_MR_RAW) {
            // SAFETY: the pointer outlives the call, and the domain is borrowed.
            let _ = unsafe { (self.domain).control(sys::FI_UNMAP_KEY, (&raw mut key).cast()) };
        }
    }
}
