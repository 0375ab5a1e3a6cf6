"""dmlx beside its fastest peer, on shapes that are drawn at random so that nothing can be tuned to them.

``cases`` draws what to time, ``tables`` makes its data, and ``estimators`` says how each library spells its model.
``jobs`` and ``scripts`` turn these into calls, ``timing`` measures them, and ``results`` and ``chart`` report.
"""
