"""The part of cumm, spconv's companion library, that programs need in order to call spconv."""

from phikernels.compat.absent import explain_missing_modules, missing_names

explain_missing_modules(__name__)
__getattr__ = missing_names(__name__)
