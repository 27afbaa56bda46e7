//! Finding the devices, and opening their stations.

use crate::exchange::Shape;
use crate::fabric::{Direction, Domain, Endpoint, Info, Library, Wants, has_gpu_driver};
use crate::helper::Helper;
use crate::interface::{OfiInterface, Setup};
use crate::network::{Network, is_link_local};
use crate::options::Options;
use crate::providers::{self, Provider, Rma};
use crate::regions::{OfiRegistration, Registered};
use crate::station::Station;
use crate::wire::{Address, Dialect, Frame};
use polyrail_plugin_api::optional::{
    Access, MemoryKind, OneSided, OneSidedFlags, OneSidedInfo, Region, Registrar, Transfer,
};
use polyrail_plugin_api::{
    ConnectionId, Costs, Device, DeviceFlags, Error, LogLevel, MIN_PAYLOAD, Result, Sent, Settings,
    Transport, log,
};
use polyrail_plugin_kit::nonce;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// The longest put or get. Longer ones are cut, so that none holds its connection for long.
const LONGEST_TRANSFER: usize = 8 << 20;
/// The most bytes each second that messages carry, as they are copied on both sides.
const COPY_BANDWIDTH: u64 = 8_000_000_000;

pub struct Ofi {
    options: Options,
    nics: Vec<Nic>,
    helper: Mutex<Weak<Helper>>,
}

struct Nic {
    info: Info,
    provider: Provider,
    device: Device,
    one_sided: OneSidedInfo,
    dialect: Dialect,
    socket_ip: IpAddr,
    registered: Arc<Registered>,
    /// The station with its regions, while anything uses that.
    memory: Mutex<Weak<Station>>,
}

impl Transport for Ofi {
    type Interface = OfiInterface;

    fn start(settings: &Settings) -> Result<Self> {
        let options = Options::read(settings)?;
        let wanted = match &options.provider {
            Some(name) => vec![(name.as_str(), format!("ofi.provider is {name:?}"))],
            None => {
                let found = providers::with_hardware().into_iter();
                Vec::from_iter(
                    found.map(|(name, device)| (name, format!("this machine has {device}"))),
                )
            }
        };
        let (mut nics, mut failures) = (Vec::new(), Vec::new());
        for (provider, why) in wanted {
            match find_nics(provider, &options) {
                Ok(found) => nics.extend(found),
                Err(error) => failures.push(format!("{why}, but {error}")),
            }
        }
        if nics.is_empty() {
            let none = "no EFA, Slingshot or Omni-Path device; ofi.provider names another provider";
            let reason = if failures.is_empty() {
                none.to_owned()
            } else {
                failures.join("; and ")
            };
            return Err(Error::unavailable(reason));
        }
        failures.iter().for_each(|line| log(LogLevel::WARN, line));
        Ok(Self {
            options,
            nics,
            helper: Mutex::default(),
        })
    }

    fn devices(&self) -> Vec<Device> {
        Vec::from_iter(self.nics.iter().map(|nic| nic.device.clone()))
    }

    fn open(&self, device: usize) -> Result<OfiInterface> {
        let nic = &self.nics[device];
        let (memory, secret) = (self.memory_station(nic)?, nonce()?);
        let mut state = memory.lock();
        let memory_name = state.exchange.name().clone();
        let (home, socket) = if state.exchange.is_listening() || state.broken.is_some() {
            drop(state);
            let home = self.open_station(nic)?;
            let socket = (home.lock().exchange).listen(nic.socket_ip, secret, memory_name)?;
            (home, socket)
        } else {
            let socket = state.exchange.listen(nic.socket_ip, secret, memory_name)?;
            drop(state);
            (memory.clone(), socket)
        };
        Ok(OfiInterface::new(Setup {
            home,
            memory,
            address: Address {
                dialect: nic.dialect.clone(),
                socket,
                secret,
            },
            realm_variable: nic.provider.realm_variable,
            linger: self.options.linger,
            confirms_gets: nic.provider.rma == Rma::Unchecked,
        }))
    }
}

/// The value that `slot` refers to, or else a new one.
fn shared<T>(slot: &Mutex<Weak<T>>, make: impl FnOnce() -> Result<Arc<T>>) -> Result<Arc<T>> {
    let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
    let value = slot.upgrade().map_or_else(make, Ok)?;
    *slot = Arc::downgrade(&value);
    Ok(value)
}

impl Ofi {
    fn memory_station(&self, nic: &Nic) -> Result<Arc<Station>> {
        shared(&nic.memory, || self.open_station(nic))
    }

    fn open_station(&self, nic: &Nic) -> Result<Arc<Station>> {
        let helper = shared(&self.helper, || Helper::start().map(Arc::new))?;
        let shape = Shape {
            packet: nic.dialect.packet,
            receives: nic.provider.receives,
            registers_buffers: nic.provider.likes_registered_buffers,
            patience: self.options.patience,
        };
        let station = Station::open(&nic.info, shape, nic.registered.clone(), helper);
        station
            .map(Arc::new)
            .map_err(|error| advise(&error, &nic.provider))
    }
}

fn advise(error: &Error, provider: &Provider) -> Error {
    Error::new(error.status(), format!("{error}; {}", provider.advice))
}

/// One entry for each of a provider's devices, with as much as the provider can do.
fn find_infos(library: &'static Library, name: &str, options: &Options) -> Result<Vec<Info>> {
    let tries = [(true, true), (true, false), (false, false)]
        .map(|(rma, gpu_memory)| Wants { rma, gpu_memory });
    let is_useful =
        |it: &Wants| (options.one_sided || !it.rma) && (!it.gpu_memory || has_gpu_driver());
    for wants in tries.into_iter().filter(is_useful) {
        let mut infos = Info::find(library, name, wants)?;
        // efa-direct lets only peers that are in its table reach its memory, and has no more to give.
        infos.retain(|it| it.fabric_name() != "efa-direct" && !it.ip().is_some_and(is_link_local));
        let Some(best) = infos.first().map(Info::provider) else {
            continue;
        };
        infos.retain(|it| it.provider() == best);
        // A device is listed once for each of its addresses.
        infos.sort_by_key(|it| {
            it.ip()
                .map_or((true, true), |ip| (ip.is_loopback(), ip.is_ipv6()))
        });
        let mut seen = rustc_hash::FxHashSet::default();
        infos.retain(|it| seen.insert(it.domain_name()));
        return Ok(infos);
    }
    let provider = Provider::named(name);
    let filter = std::env::var("FI_PROVIDER").map(|it| format!(" while FI_PROVIDER is {it:?}"));
    Err(Error::unavailable(format!(
        "libfabric {} offers no {name} device{}; if `fi_info -l` lacks {name}, install a libfabric that has it, and otherwise {}",
        library.version(),
        filter.unwrap_or_default(),
        provider.advice,
    )))
}

/// Opens a device once, to fail early if that cannot be done. Says whether it writes by itself.
fn probe(info: &Info, provider: &Provider) -> Result<bool> {
    let mut domain = Domain::open(info)?;
    Ok(match provider.rma {
        Rma::AskEfa => {
            Endpoint::<()>::open(&mut domain, false)?.efa_writes_in_hardware(&mut domain)
        }
        other => other == Rma::Device,
    })
}

fn find_nics(name: &str, options: &Options) -> Result<Vec<Nic>> {
    let library = Library::get()?;
    if library.is_inherited() && !Provider::named(name).survives_fork {
        return Err(Error::unavailable(
            "that provider would use the devices of the process that this one was forked from; call exec, or fork before making a context",
        ));
    }
    let infos = find_infos(library, name, options)?;
    let provider = Provider::named(&infos[0].provider());
    // A job may have been given only some of the devices.
    let mut probed = probe(&infos[0], &provider);
    for info in &infos[1..] {
        probed = probed.or_else(|first| probe(info, &provider).map_err(|_| first));
    }
    let puts = probed.map_err(|error| advise(&error, &provider))?
        || options.emulated_put && provider.rma != Rma::Unchecked;
    let network = Network::read()?;
    let chosen = options.socket_device.as_deref().map(|it| network.named(it));
    let chosen = chosen.transpose()?;
    let describe = |info| {
        Nic::new(
            info,
            provider,
            puts && options.one_sided,
            chosen,
            &network,
            options,
        )
    };
    Ok(Vec::from_iter(infos.into_iter().map(describe)))
}

impl Nic {
    fn new(
        info: Info,
        provider: Provider,
        puts: bool,
        chosen: Option<IpAddr>,
        network: &Network,
        options: &Options,
    ) -> Self {
        let name = info.domain_name();
        let name = name.strip_suffix("-rdm").unwrap_or(&name);
        let pci_bus_id = info.pci_bus_id().or_else(|| providers::pci_bus_id(name));
        let pci_bus_id = pci_bus_id.unwrap_or_default();
        let own_ip = match provider.name {
            "shm" => Some(Ipv4Addr::LOCALHOST.into()),
            _ => info.ip(),
        };
        let is_local = own_ip.is_some_and(|ip| ip.is_loopback());
        let socket_ip = own_ip.filter(|_| is_local).or(chosen).or(own_ip);
        let socket_ip = socket_ip.or_else(|| network.beside(&pci_bus_id));

        let packet = provider.packet.min(info.longest_message());
        let bandwidth = match info.bits_per_second() {
            _ if is_local => COPY_BANDWIDTH,
            speed => speed.map_or(provider.bandwidth, |bits| bits / 8),
        };
        let costs = Costs {
            latency_ns: provider.latency_ns
                / if is_local && info.ip().is_some() {
                    3
                } else {
                    1
                },
            overhead_ns: provider.overhead_ns,
            bandwidth: match is_local {
                true => bandwidth / 2,
                false => (bandwidth / 10 * 9).min(COPY_BANDWIDTH),
            },
            poll_ns: provider.poll_ns,
            peer_latency_ps: 0,
        };
        let mut device = Device::new(name, packet.saturating_sub(Frame::MOST_OVERHEAD), costs);
        device.pci_bus_id = pci_bus_id;
        if is_local {
            device.flags = DeviceFlags::INTRA_NODE;
        }
        device.unusable = if info.is_down() {
            Some("its link is down".to_owned())
        } else if device.max_payload < MIN_PAYLOAD {
            Some(format!("its messages have at most {packet} bytes"))
        } else {
            let reason = "no network interface is up with an IP address, which connecting needs";
            socket_ip.is_none().then(|| reason.to_owned())
        };

        let longest = match info.has_rma() && options.one_sided {
            true => LONGEST_TRANSFER.min(info.longest_message()),
            false => 0,
        };
        let flags = match info.takes_gpu_memory() && !is_local {
            true if info.library().takes_dmabuf() => {
                OneSidedFlags::DEVICE_MEMORY | OneSidedFlags::DMABUF
            }
            true => OneSidedFlags::DEVICE_MEMORY,
            false => OneSidedFlags::default(),
        };
        Self {
            one_sided: OneSidedInfo {
                max_put: if puts { longest } else { 0 },
                max_get: longest,
                latency_ns: 2 * costs.latency_ns,
                bandwidth,
                flags,
            },
            dialect: Dialect {
                provider: info.provider(),
                realm: provider.realm(),
                packet,
            },
            socket_ip: socket_ip.unwrap_or(Ipv4Addr::LOCALHOST.into()),
            info,
            provider,
            device,
            registered: Arc::default(),
            memory: Mutex::default(),
        }
    }
}

impl OneSided for Ofi {
    fn one_sided_info(&self, device: usize) -> OneSidedInfo {
        self.nics[device].one_sided
    }

    fn put(
        interface: &mut OfiInterface,
        connection: ConnectionId,
        transfer: Transfer<'_>,
    ) -> Result<Sent> {
        interface.transfer(connection, Direction::Put, transfer)
    }

    fn get(
        interface: &mut OfiInterface,
        connection: ConnectionId,
        transfer: Transfer<'_>,
    ) -> Result<Sent> {
        interface.transfer(connection, Direction::Get, transfer)
    }
}

impl Registrar for Ofi {
    type Registration = OfiRegistration;

    fn register(&self, device: usize, region: &Region) -> Result<OfiRegistration> {
        let nic = &self.nics[device];
        let needs = match (region.kind, region.dmabuf) {
            (_, 0..) => OneSidedFlags::DMABUF,
            (MemoryKind::DEVICE, _) => OneSidedFlags::DEVICE_MEMORY,
            _ => OneSidedFlags::default(),
        };
        if !nic.one_sided.flags.contains(needs) {
            return Err(Error::invalid(
                "the provider does not take a GPU's memory in this way",
            ));
        }
        let is_local_only = !region.access.contains(Access::REMOTE_READ)
            && !region.access.contains(Access::REMOTE_WRITE);
        let is_needless = is_local_only
            && nic.device.flags == DeviceFlags::INTRA_NODE
            && !nic.info.needs_local_regions();
        if nic.one_sided.max_get == 0 || is_needless {
            return Ok(OfiRegistration::default());
        }
        OfiRegistration::new(self.memory_station(nic)?, nic.registered.clone(), region)
    }
}
