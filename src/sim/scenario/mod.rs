//! Scenarios: a fabric, its traffic, and what to compare on it.

mod document;
mod shapes;
mod text;
mod traffic;

use std::path::Path;
use std::sync::Arc;

pub(super) use self::traffic::Flow;
use self::traffic::{Poisson, Traffic};
use super::fabric::{Config, Fabric};
use super::topology::{Routes, Topology};
use super::{Error, Pfc, Result, Simulation, ensure};
use crate::congestion;

const MAX_DATA_PACKETS: u64 = 2_000_000_000;

const BUILT_IN: [(&str, &str); 7] = [
    ("incast", include_str!("built_in/incast.toml")),
    ("fairness", include_str!("built_in/fairness.toml")),
    ("few-flows", include_str!("built_in/few-flows.toml")),
    ("burst", include_str!("built_in/burst.toml")),
    ("victim", include_str!("built_in/victim.toml")),
    ("leaf-spine", include_str!("built_in/leaf-spine.toml")),
    ("fat-tree", include_str!("built_in/fat-tree.toml")),
];

/// A fabric and its traffic.
#[derive(Debug)]
pub struct Scenario {
    name: String,
    description: String,
    controllers: Vec<String>,
    pfc_modes: Vec<Pfc>,
    topology: Arc<Topology>,
    routes: Arc<Routes>,
    config: Config,
    traffic: Vec<Traffic>,
}

impl Scenario {
    fn new(name: &str, topology: Topology, config: Config, traffic: Vec<Traffic>) -> Self {
        let suitable = |name: &String| {
            congestion::lookup(name).is_ok_and(|found| Fabric::SIGNALS.contains(found.needs()))
        };
        Self {
            name: name.into(),
            description: String::new(),
            controllers: congestion::names().into_iter().filter(suitable).collect(),
            pfc_modes: vec![Pfc::On],
            routes: Arc::new(Routes::new(&topology, config.mtu)),
            topology: Arc::new(topology),
            config,
            traffic,
        }
    }

    /// The names that [`built_in`](Self::built_in) accepts.
    pub fn built_in_names() -> impl Iterator<Item = &'static str> {
        BUILT_IN.iter().map(|(name, _)| *name)
    }

    /// One of the scenarios that ship with Weir.
    pub fn built_in(name: &str) -> Result<Self> {
        let Some((_, text)) = BUILT_IN.iter().find(|(known, _)| *known == name) else {
            let known = Self::built_in_names().collect::<Vec<_>>().join(", ");
            return Err(Error::new(format!("unknown scenario {name:?}; choose one of: {known}")));
        };
        document::parse(name, text, Path::new(""))
    }

    /// Reads a TOML scenario. The files that it names are relative to its folder.
    pub fn from_toml(path: &Path) -> Result<Self> {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        text::read(path, |text| document::parse(&name, text, path.parent().unwrap_or(path)))
    }

    /// Reads a topology file and a flow file, in the formats of HPCC's ns-3 simulator.
    pub fn from_flows(topology: &Path, flows: &Path) -> Result<Self> {
        let topology = text::read(topology, text::topology)?;
        let listed = text::read(flows, |text| text::flows(text, &topology))?;
        Ok(Self::new(&name_of(flows), topology, Config::default(), vec![Traffic::Listed(listed)]))
    }

    /// Reads a topology file and a size distribution, from which `flows` flows are drawn between
    /// random hosts so that they offer the share `load` of the hosts' capacity.
    pub fn from_sizes(topology: &Path, sizes: &Path, load: f64, flows: u32) -> Result<Self> {
        let topology = text::read(topology, text::topology)?;
        let hosts: Vec<_> = topology.hosts().collect();
        let distribution = text::read(sizes, text::sizes)?;
        let poisson = Poisson::new("all", hosts.clone(), hosts, distribution, load, flows)?;
        Ok(Self::new(&name_of(sizes), topology, Config::default(), vec![Traffic::Poisson(poisson)]))
    }

    /// Its name, for reports.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What its author says of it.
    pub fn description(&self) -> &str {
        &self.description
    }

    /// The specs of the controllers that it compares. If it names none, all that can run.
    pub fn controllers(&self) -> &[String] {
        &self.controllers
    }

    /// The PFC modes that it compares.
    pub fn pfc_modes(&self) -> &[Pfc] {
        &self.pfc_modes
    }

    /// Sets up one run. The seed decides the traffic, the routes, the marks and the losses.
    pub fn prepare(&self, controller: &str, pfc: Pfc, seed: u64) -> Result<Simulation> {
        let found = congestion::lookup(controller).map_err(Error::new)?;
        Fabric::SIGNALS
            .check("the simulator's flow mode", controller, &*found)
            .map_err(Error::new)?;

        let count: u64 = self.traffic.iter().map(Traffic::count).sum();
        ensure!(count > 0, "the scenario has no flows");
        traffic::check_count(count)?;
        let mut random = fastrand::Rng::with_seed(seed);
        let mut flows = Vec::new();
        for traffic in &self.traffic {
            traffic.generate(&self.topology, &mut random.fork(), &mut flows)?;
        }
        for Flow { from, to, .. } in &flows {
            let connected = self.routes.connects(&self.topology, *from, *to);
            ensure!(connected, "no route leads from host {} to host {}", from.0, to.0);
        }
        let packets: u64 =
            flows.iter().map(|flow| flow.bytes.div_ceil(self.config.mtu.into())).sum();
        ensure!(
            packets <= MAX_DATA_PACKETS,
            "{packets} packets are past the limit of {MAX_DATA_PACKETS}"
        );

        let (topology, routes) = (self.topology.clone(), self.routes.clone());
        let fabric = Fabric::new(topology, routes, self.config, found, pfc, random)?;
        Ok(Simulation::new(fabric, flows, packets))
    }
}

/// A file's stem, or its folder's name where the stem only says what kind of file it is.
fn name_of(path: &Path) -> String {
    let stem = path.file_stem().unwrap_or_default();
    let folder = path.parent().and_then(Path::file_name).filter(|_| stem == "flows");
    folder.unwrap_or(stem).to_string_lossy().into()
}
