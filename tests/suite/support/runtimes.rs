//! The kinds of runtime that a program may call from.

use tokio::runtime::Builder;
use weir_tests::control::THREADS;

use super::on_runtime;

pub(crate) fn multi_thread() -> Builder {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(THREADS);
    builder
}

/// Runs `work` on a runtime whose timers never fire.
pub(crate) async fn without_timers(work: impl AsyncFnOnce() + Send + 'static) {
    on_runtime(Builder::new_current_thread(), async move || {
        tokio::time::pause();
        // While a blocking task runs, a paused clock does not skip ahead either.
        let (_running, ended) = std::sync::mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || ended.recv());
        work().await;
    })
    .await;
}

#[derive(Clone, Copy, Debug)]
enum Runtime {
    CurrentThread,
    MultiThread,
    WithoutTimers,
}

/// Where a call's future is polled: in a spawned task or in `block_on`, on some kind of runtime.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Caller {
    runtime: Runtime,
    is_spawned: bool,
}

impl Caller {
    /// Both callers on both of tokio's runtimes.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        Self::on(Runtime::CurrentThread).chain(Self::on(Runtime::MultiThread))
    }

    /// Both callers on a runtime whose timers never fire.
    pub(crate) fn without_timers() -> impl Iterator<Item = Self> {
        Self::on(Runtime::WithoutTimers)
    }

    fn on(runtime: Runtime) -> impl Iterator<Item = Self> {
        [false, true].into_iter().map(move |is_spawned| Self { runtime, is_spawned })
    }

    /// Runs `work` on a new runtime, which has shut down by the time this returns.
    pub(crate) async fn run(self, work: impl Future<Output = ()> + Send + 'static) {
        println!("{self:?}");
        let work = async move || match self.is_spawned {
            true => tokio::spawn(work).await.unwrap(),
            false => work.await,
        };
        match self.runtime {
            Runtime::CurrentThread => on_runtime(Builder::new_current_thread(), work).await,
            Runtime::MultiThread => on_runtime(multi_thread(), work).await,
            Runtime::WithoutTimers => without_timers(work).await,
        }
    }
}
