//! Turns what a tenant uploads into code that workers can run, and caches it by digest.
#![allow(unsafe_code)]

pub mod child;
pub mod job;
mod turns;

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use weft_admission::{Proof, Refusal, Summary};
use weft_dataplane::Code;
use weft_jit::{Image, Options, Tier};

use self::job::{Job, Product, broken};
use self::turns::Turns;
use crate::certificate::{self, Certified};
use crate::config::{Admission, Tenant, Unproven};
use crate::registry::Registry;
use crate::{Provider, lock};

/// How many images are kept for each tenant that is not running them.
const KEPT: usize = 8;
/// And how many for the registry.
const KEPT_FOR_REGISTRY: usize = 256;
const NICENESS: i32 = 10;
/// LLVM and Prevail recurse.
const STACK: usize = 64 << 20;

/// Who wants a program. Each takes its own turns, and fills its own share of the cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Asker {
    Guest(usize),
    Operator,
    Registry,
}

pub enum Source<'a> {
    File(&'a [u8]),
    Named(&'a str),
}

#[derive(Clone, PartialEq, Eq)]
struct Key {
    digest: [u8; 32],
    function: Option<String>,
    proof: Proof,
    options: Options,
}

pub struct Built {
    pub summary: Summary,
    pub code: Arc<Code>,
    key: Key,
    first_tier: Tier,
}

impl Built {
    pub fn is_optimised(&self) -> bool {
        self.first_tier == Tier::Optimised || self.code.is_improved()
    }

    pub fn proof(&self) -> Proof {
        if self.summary.cost.is_none() {
            Proof::Confined
        } else {
            self.key.proof
        }
    }
}

/// The time that verifying and compiling took. Both are zero for a cached program.
pub type Times = [Duration; 2];

pub struct Compiler {
    provider: Provider,
    admission: Admission,
    turns: Arc<Turns>,
    /// The most recently used last.
    cache: Mutex<Vec<(Asker, Arc<Built>)>>,
}

impl Compiler {
    pub fn new(provider: Provider, admission: Admission) -> Arc<Self> {
        Arc::new(Self {
            provider,
            admission,
            turns: Arc::default(),
            cache: Mutex::default(),
        })
    }

    /// Admits and compiles a program under `tenant`'s limits.
    pub fn build(
        self: &Arc<Self>,
        asker: Asker,
        tenant: &Tenant,
        source: Source<'_>,
        function: Option<String>,
    ) -> Result<(Arc<Built>, Times), Refusal> {
        let job = self.job(tenant, source, function)?;
        let key = Key {
            digest: weft_admission::digest(&job.object),
            function: job.function.clone(),
            proof: job.proof,
            options: job.options,
        };
        let job = Job {
            options: Options {
                tier: Tier::Quick,
                ..job.options
            },
            ..job
        };
        if let Some(built) = self.cached(asker, &key, &job) {
            return Ok((built, Times::default()));
        }
        let turn = self.turns.wait(match asker {
            Asker::Guest(tenant) => tenant,
            Asker::Operator => usize::MAX,
            Asker::Registry => usize::MAX - 1,
        });
        if let Some(built) = self.cached(asker, &key, &job) {
            return Ok((built, Times::default()));
        }
        let (this, (reply, outcome)) = (self.clone(), mpsc::channel());
        let work = move || {
            let _turn = turn;
            // SAFETY: the call takes numbers. On Linux it affects this thread alone.
            unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, NICENESS) };
            let outcome = this.first_image(asker, key, &job);
            let _ = reply.send(outcome.clone());
            if let Some((built, _)) = outcome.ok().filter(|(built, _)| !built.is_optimised()) {
                this.optimise(&built, job);
            }
        };
        std::thread::Builder::new()
            .name("weft-compiler".into())
            .stack_size(STACK)
            .spawn(work)
            .map_err(broken)?;
        outcome
            .recv()
            .unwrap_or_else(|_| Err(broken("the compiler's thread stopped")))
    }

    fn job(
        &self,
        tenant: &Tenant,
        source: Source<'_>,
        function: Option<String>,
    ) -> Result<Job, Refusal> {
        let (file, is_named) = match (source, &self.admission.registry) {
            (Source::File(file), _) => (file.to_vec(), false),
            (Source::Named(name), Some(folder)) => (
                Registry(folder).read(name).map_err(|error| {
                    Refusal::new(error.to_string(), "`weft registry list` shows the names")
                })?,
                true,
            ),
            (Source::Named(_), None) => {
                return Err(Refusal::new(
                    "this host has no registry",
                    "upload the program itself",
                ));
            }
        };
        let (object, proof) = if is_named
            || self.admission.require_certificates
            || certificate::is_certified(&file)
        {
            let certified = Certified::open(&file)?;
            certified.check_trust(&self.admission)?;
            if certified.statement.cost > tenant.max_cost && tenant.unproven == Unproven::Refuse {
                return Err(Refusal::over_limit(
                    certified.statement.cost,
                    tenant.max_cost,
                ));
            }
            (certified.object.to_vec(), Proof::Certified)
        } else {
            (file, Proof::Verified)
        };
        let options = Options {
            tier: Tier::Optimised,
            trust_reads: tenant.unproven == Unproven::ConfineWrites,
            harden: tenant.harden,
        };
        Ok(Job {
            object,
            function,
            proof,
            confine: tenant.unproven != Unproven::Refuse,
            max_cost: tenant.max_cost,
            options,
        })
    }

    fn cached(&self, asker: Asker, key: &Key, job: &Job) -> Option<Arc<Built>> {
        let is_allowed = |built: &Built| {
            built
                .summary
                .cost
                .map_or(job.confine, |cost| cost <= job.max_cost)
        };
        let built = lock(&self.cache)
            .iter()
            .find(|(_, built)| built.key == *key && is_allowed(built))?
            .1
            .clone();
        self.remember(asker, &built);
        Some(built)
    }

    fn remember(&self, asker: Asker, built: &Arc<Built>) {
        let mut cache = lock(&self.cache);
        cache.retain(|(owner, other)| *owner != asker || !Arc::ptr_eq(other, built));
        cache.push((asker, built.clone()));
        let own: Vec<_> = (0..cache.len())
            .filter(|&index| cache[index].0 == asker)
            .collect();
        if own.len()
            > if asker == Asker::Registry {
                KEPT_FOR_REGISTRY
            } else {
                KEPT
            }
        {
            cache.remove(own[0]);
        }
    }

    fn produce(&self, job: &Job) -> Result<(Arc<Image>, Product), Refusal> {
        let product = if self.admission.sandbox {
            child::run(job)
        } else {
            job.run(&self.provider)
        }?;
        // SAFETY: this build of Weft has just made the code and the summary together.
        let image = unsafe {
            Image::load(
                &product.code,
                product.summary.clone(),
                &self.provider.extensions,
            )
        };
        Ok((Arc::new(image.map_err(broken)?), product))
    }

    fn first_image(
        &self,
        asker: Asker,
        key: Key,
        job: &Job,
    ) -> Result<(Arc<Built>, Times), Refusal> {
        let (
            image,
            Product {
                summary,
                tier,
                verify_time,
                compile_time,
                ..
            },
        ) = self.produce(job)?;
        let shapes = summary.maps.iter().map(|map| map.shape).collect();
        // SAFETY: the image owns its entry points, and the shapes are from its summary.
        let code = Arc::new(unsafe {
            Code::new(image.entry_points(), image, shapes, summary.is_function)
        });
        let built = Arc::new(Built {
            summary,
            code,
            key,
            first_tier: tier,
        });
        self.remember(asker, &built);
        Ok((built, [verify_time, compile_time]))
    }

    fn optimise(&self, built: &Built, job: Job) {
        // Prevail has had its say.
        let proof = if built.proof() == Proof::Confined {
            Proof::Confined
        } else {
            Proof::Certified
        };
        match self.produce(&Job {
            proof,
            confine: false,
            options: built.key.options,
            ..job
        }) {
            // SAFETY: the image owns its entry points, and has the same maps.
            Ok((image, product)) if product.summary == built.summary => unsafe {
                built.code.improve(image.entry_points(), image)
            },
            _ => log::warn!(
                "program {} stays in the quick tier",
                hex::encode(&built.summary.digest[..8])
            ),
        }
    }
}

/// Refuses a program whose lanes would race to change one table.
pub fn check_lanes(summary: &Summary, lanes: usize) -> Result<(), Refusal> {
    let raced = summary
        .maps
        .iter()
        .find(|map| lanes > 1 && map.rekeyed && map.shape.is_table() && !map.shape.is_per_lane());
    raced.map_or(Ok(()), |map| {
        Err(Refusal::new(
            format!(
                "the program adds or removes keys of `{}`, which the tenant's {lanes} lanes would \
                 share",
                map.name
            ),
            "give the map a per-CPU type, so that each lane has its own; or give the tenant one \
             lane",
        ))
    })
}
