"""How a notebook shows each result. Importing this module registers the views."""

from snn_deploy.api.checking import Check
from snn_deploy.api.exporting import Export
from snn_deploy.api.simulation import Simulation
from snn_deploy.messages.showing import notebook_view
from snn_deploy.profiler.result import Profile
from snn_deploy.report.console import as_html
from snn_deploy.report.deployment import check_report, export_report, simulation_report
from snn_deploy.report.profile import profile_view
from snn_deploy.report.tuning import tuning_report
from snn_deploy.tuning.result import Tuning

notebook_view.register(Check, lambda result: as_html(check_report(result), result.warnings))
notebook_view.register(Export, lambda result: as_html(export_report(result), result.warnings))
notebook_view.register(Simulation, lambda result: as_html(simulation_report(result), result.warnings))
notebook_view.register(Tuning, lambda result: as_html(tuning_report(result), result.warnings))
notebook_view.register(Profile, profile_view)
